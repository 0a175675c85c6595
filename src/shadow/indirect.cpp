// Replays whose parts cannot be read straight from the operands: windows, folds and moves.

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "shadow/replayer.h"

namespace halfwatch::detail {

/// The input's rows in the window of each part, and -1 for padding.
std::vector<int64_t> Replayer::rows_under(std::span<const int64_t> parts) const {
  const Window& window = split_.window.value();
  std::vector<int64_t> rows;
  for (const int64_t part : parts) {
    for (int64_t tap = 0; tap < window.taps; ++tap) {
      const int64_t row = window.row(part % window.output_rows, tap);
      rows.push_back(row < 0 || row >= window.input_rows
                         ? -1
                         : part / window.output_rows * window.input_rows + row);
    }
  }
  return rows;
}

/// Each part's window, as an image of its own.
Replayer::Operand Replayer::read_windows(std::span<const int64_t> parts, Correct correct) {
  std::vector<int64_t> rows = rows_under(parts);
  const std::vector<int64_t> wanted = rows;
  for (int64_t& row : rows) row = std::max<int64_t>(row, 0);
  Operand operand = read(0, split_.inputs[0], rows, correct);
  const bool corrected = operand.corrected();
  for (at::Tensor* values : {&operand.wide, &operand.truth}) {
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i] < 0) values->select(0, i).zero_();
    }
    *values = values->squeeze(2).unflatten(0, {std::ssize(parts), -1}).transpose(1, 2);
  }
  if (!corrected) operand.truth = operand.wide;
  return operand;
}

Replayer::Operand Replayer::fold(int64_t part, Correct correct) {
  const Cut cut = split_.inputs[0].by_element();
  const int64_t length = split_.inputs[0].inner_size();
  const int64_t stretches = (length + tile_ - 1) / tile_;
  std::vector<at::Tensor> wide;
  std::vector<at::Tensor> truth;
  for (int64_t begin = 0; begin < length; begin += tile_) {
    std::vector<int64_t> elements(std::min(tile_, length - begin));
    std::iota(elements.begin(), elements.end(), part * length + begin);
    operands_[0] = read(0, cut, elements, correct);
    const Operand partial = evaluate({&part, 1});
    // The last stretch may be shorter, and then counts for less in a mean.
    const double weight = step_.op->short_name() == "mean"
                              ? static_cast<double>(std::ssize(elements) * stretches) / length
                              : 1;
    wide.push_back(partial.wide.flatten().mul(weight));
    truth.push_back(partial.truth.flatten().mul(weight));
  }
  operands_[0] = {at::cat(wide), at::cat(truth)};
  return evaluate({&part, 1});
}

const MoveMap& Replayer::move_map() {
  if (move_map_) return *move_map_;
  if (MoveMap::bytes(step_, output_) > std::min(budget_, MoveMap::kMostBytes))
    throw NoReplay(Obstacle::over_budget, step_.op);
  move_map_ = MoveMap::of(step_, output_, [&](const Value& input) { return host(input); });
  if (!move_map_) throw NoReplay(Obstacle::no_wide_kernel, step_.op);
  return *move_map_;
}

Replayer::Operand Replayer::move(std::span<const int64_t> parts, std::span<const double> actual,
                                 Correct correct) {
  const MoveMap& from = move_map();
  Operand result{at::empty({std::ssize(parts)}, at::kDouble), {}};
  const std::span<double> wide = elements_of(result.wide);
  for (size_t j = 0; j < parts.size(); ++j) wide[j] = from.constant(parts[j]).value_or(actual[j]);
  result.truth = result.wide.clone();
  const std::span<double> truth = elements_of(result.truth);
  for (size_t i = 0; i < correct.size(); ++i) {
    const Value& input = step_.inputs[i];
    if (!correct[i]) continue;
    if (!input.floating()) throw NoReplay(Obstacle::over_budget, step_.op);
    std::vector<size_t> takers;
    std::vector<int64_t> places;
    std::vector<double> values;
    for (size_t j = 0; j < parts.size(); ++j) {
      const int64_t place = from.place_in(i, parts[j]);
      if (place < 0) continue;
      takers.push_back(j);
      places.push_back(place);
      values.push_back(actual[j]);
    }
    correct[i](Layout(split_.inputs[i], input.strides, input.offset).offsets(places), values);
    for (size_t k = 0; k < takers.size(); ++k) truth[takers[k]] = values[k];
  }
  return result;
}

}  // namespace halfwatch::detail
