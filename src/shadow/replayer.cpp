#include "shadow/replayer.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <c10/core/DynamicCast.h>

#include <algorithm>
#include <numeric>

#include "scan/tensor.h"
#include "shadow/replay.h"
#include "trace/keep.h"

namespace halfwatch::detail {
namespace {

/// An element in a tile takes its offset, its two values, and a copy for the op to write into.
constexpr int64_t kBytesPerElement = 4 * sizeof(double);
/// Tiles that fit in a cache are the fastest.
constexpr int64_t kTileElements = int64_t{1} << 18;

at::Tensor doubles(at::IntArrayRef shape) { return at::empty(shape, at::kDouble); }

}  // namespace

Replayer::Replayer(const Step& step, const Value& output, int64_t budget, const Limits* limit,
                   Grain grain)
    : step_(step),
      output_(output),
      budget_(budget),
      tile_(std::clamp<int64_t>(budget / (4 * kBytesPerElement), 1, kTileElements)),
      call_{step, output, limit},
      split_(Cut()),
      operands_(step.inputs.size()) {
  if (!step.replayable()) throw NoReplay(Obstacle::not_repeatable, step_.op);
  const StepCall call(step, output);
  int64_t elements = output.numel;
  for (const Value& input : step.inputs) elements += input.numel;
  const std::optional<Split> split = step.model().split(call, tile_);
  const bool whole = !split || (grain == Grain::whole && split->way == Split::Way::call &&
                                !split->ranks && elements * kBytesPerElement <= budget);
  split_ = whole ? unsplit(call) : *split;
  const Footprint most = footprint([](size_t /*input*/) { return true; });
  const bool too_large = (most.shared + most.each) * kBytesPerElement > budget;
  if (!too_large && grain != Grain::finest) return;
  Split finer = step.model().split_further(call, split_);
  if (too_large || (finer.way == Split::Way::moved && split_.output.inner_size() > 1))
    split_ = std::move(finer);
}

const at::Tensor& Replayer::host(const Value& value) {
  at::Tensor& tensor = on_host_[&value];
  if (!tensor.defined()) tensor = on_host(intact(step_, value));
  if (!tensor.defined()) throw NoReplay(Obstacle::operand_lost, step_.op);
  return tensor;
}

at::Tensor Replayer::nearest(const Value& value) const {
  const auto copied = on_host_.find(&value);
  at::Tensor tensor = copied != on_host_.end() ? copied->second : intact(step_, value);
  if (!tensor.defined()) throw NoReplay(Obstacle::operand_lost, step_.op);
  return tensor;
}

Parts Replayer::in_output(Magnitudes wanted) {
  Parts found(parts());
  find(host(output_), split_.output, wanted, found);
  return found;
}

Parts Replayer::with_row_below(double least) {
  const Axes& inner = split_.output.inner;
  if (inner.size() != 1 || inner[0].dim + 1 != std::ssize(output_.shape))
    return Parts(parts(), /*all=*/true);
  Parts found = in_output(Magnitudes::from(least));
  found.invert();
  return found;
}

Parts Replayer::named_parts() {
  Parts named(parts());
  const at::Tensor list = host(step_.inputs[split_.named_by.value()]).to(at::kLong).contiguous();
  for (const int64_t place : std::span(list.const_data_ptr<int64_t>(), list.numel())) {
    if (place < 0 || place >= split_.group) continue;
    for (int64_t part = place; part < parts(); part += split_.group) named.add(part);
  }
  return named;
}

Parts Replayer::reading(size_t input, c10::function_ref<void(const Cut&, Parts&)> mark) {
  const Value& value = step_.inputs[input];
  if (split_.way == Split::Way::formula) return Parts(parts(), /*all=*/true);
  const bool moved = split_.way == Split::Way::moved;
  const Window* window = input == 0 && split_.window ? &*split_.window : nullptr;
  if (moved && !value.floating()) throw NoReplay(Obstacle::over_budget, step_.op);
  // Parts in a row that read the same elements are looked at once.
  Cut cut = split_.inputs[input];
  int64_t alike = 1;
  for (; cut.shared && !cut.parts.empty() && cut.parts.back().dim == Axis::kBroadcast;
       cut.parts.pop_back())
    alike *= cut.parts.back().size;
  Parts marked(moved               ? value.numel
               : window != nullptr ? value.shape[0] * window->input_rows
                                   : parts() / alike);
  mark(cut, marked);
  if (alike > 1) marked = marked.repeated(alike);
  if (split_.named_by && input != split_.named_by) marked &= named_parts();
  if (!moved && window == nullptr) return marked;
  const auto is_marked = [&](int64_t place) { return place >= 0 && marked.has(place); };
  const MoveMap* from = moved ? &move_map() : nullptr;
  Parts found(parts());
  for (int64_t part = 0; part < parts(); ++part) {
    if (moved ? is_marked(from->place_in(input, part))
              : std::ranges::any_of(rows_under({&part, 1}), is_marked))
      found.add(part);
  }
  return found;
}

Parts Replayer::in_input(size_t input, Magnitudes wanted) {
  return reading(input, [&](const Cut& cut, Parts& found) {
    find(host(step_.inputs[input]), cut, wanted, found);
  });
}

Parts Replayer::in_input(size_t input, const Patches& patches, std::optional<uint16_t> source) {
  const Value& value = step_.inputs[input];
  return reading(input, [&](const Cut& cut, Parts& found) {
    Layout(cut, value.strides, value.offset).for_each_run([&](const auto& run) {
      patches.for_each(run.offset, run.stride, run.count, [&](int64_t i, uint16_t its) {
        if (its == source.value_or(its)) found.add(run.part + i * run.part_stride);
      });
    });
  });
}

Replayer::Footprint Replayer::footprint(c10::function_ref<bool(size_t)> corrected) const {
  const auto converted = [](int64_t count) {
    return count * int64_t{sizeof(double)} / kBytesPerElement;
  };
  Footprint held{.each = split_.output.inner_size() + converted(split_.scratch)};
  for (size_t i = 0; i < split_.inputs.size(); ++i) {
    const Cut& cut = split_.inputs[i];
    const int64_t count = cut.inner_size();
    (cut.shared ? held.shared : held.each) +=
        cut.shared && !corrected(i) ? converted(count) : count;
  }
  return held;
}

int64_t Replayer::parts_per_tile(Correct correct) const {
  const Footprint held =
      split_.way == Split::Way::folded
          ? Footprint{.shared = split_.inputs[0].inner_size() / tile_, .each = tile_}
          : footprint([&](size_t input) { return bool(correct[input]); });
  if ((held.shared + held.each) * kBytesPerElement > budget_)
    throw NoReplay(Obstacle::over_budget, step_.op);
  return std::max<int64_t>(tile_ / held.each, 1);
}

void Replayer::run(const Parts& parts, Correct correct,
                   c10::function_ref<void(const Tile&)> visit) {
  std::vector<int64_t> some;
  const int64_t most = parts.empty() ? 0 : parts_per_tile(correct);
  parts.for_each([&](int64_t part) {
    some.push_back(part);
    if (std::ssize(some) == most) run(std::exchange(some, {}), correct, visit);
  });
  run(some, correct, visit);
}

void Replayer::run(std::span<const int64_t> parts, Correct correct,
                   c10::function_ref<void(const Tile&)> visit) {
  while (!parts.empty()) {
    const int64_t next_group = (parts[0] / split_.group + 1) * split_.group;
    const int64_t count = std::min(std::ranges::lower_bound(parts, next_group) - parts.begin(),
                                   parts_per_tile(correct));
    run_tile(parts.first(count), correct, visit);
    parts = parts.subspan(count);
  }
}

Replayer::Values Replayer::read(size_t input, const Cut& cut, std::span<const int64_t> parts,
                                Correct correct) {
  const Value& value = step_.inputs[input];
  const at::Tensor tensor = nearest(value);
  Shape shape(split_.leading, 1);
  if (cut.shared) {
    parts = parts.first(1);
  } else {
    shape.push_back(std::ssize(parts));
  }
  for (const Axis& axis : cut.inner) shape.push_back(axis.size);

  Values operand;
  const Layout in_memory(cut, tensor.strides(), tensor.storage_offset());
  if (cut.shared) {  // LibTorch converts a block of weights faster
    Shape strides(split_.leading, 0);
    for (const Axis& axis : cut.inner)
      strides.push_back(axis.dim == Axis::kBroadcast ? 0 : tensor.stride(axis.dim));
    operand.wide = in_fp64(tensor.as_strided(shape, strides, in_memory.first_of(parts[0])).cpu());
    // The elements themselves are needed in order only to be changed.
    if (correct[input] || call_.limit != nullptr || !split_.product)
      operand.wide = doubles(shape).copy_(operand.wide);
  } else {
    operand.wide = doubles(shape);
    gather(tensor, in_memory.offsets(parts), elements_of(operand.wide).data());
  }
  operand.truth = operand.wide;
  if (correct[input]) {
    at::Tensor truth = operand.wide.clone();
    if (correct[input](Layout(cut, value.strides, value.offset).offsets(parts), elements_of(truth)))
      operand.truth = std::move(truth);
  }

  const bool bound = is_bound(step_, value);
  // In a sum over many elements, a wider mask would drown the errors of all the others.
  const Handling handling = step_.handling(value);
  const bool mask = value.mask && !handling.any(Handling::clamps) &&
                    (step_.op->maps_elements() || handling.any(Handling::takes_mask));
  if (call_.limit != nullptr && value.floating() && (mask || bound)) {
    const double at_limit = kAtLimit * (bound ? *call_.limit : limits(value.dtype)).max;
    const std::span<double> values = elements_of(operand.wide);
    const std::span<double> corrected = elements_of(operand.truth);
    for (size_t i = 0; i < values.size(); ++i) {
      if (bound ? std::abs(values[i]) >= at_limit
                : corrected[i] == values[i] && values[i] <= -at_limit)
        corrected[i] = values[i] *= kWiden;
    }
  }
  return operand;
}

/// An index is as good as the true one if it picks the same true value.
void Replayer::forgive_ties(const at::Tensor& truth, std::span<const double> actual) const {
  const std::span<const double> values = elements_of(operands_[0].truth);
  const std::span<double> indices = elements_of(truth);
  const size_t length = split_.inputs[0].inner_size();
  const size_t picked = split_.output.inner_size();
  for (size_t i = 0; i < indices.size(); ++i) {
    const auto row = values.subspan(i / picked * length, length);
    if (std::min(indices[i], actual[i]) >= 0 && std::max(indices[i], actual[i]) < length &&
        row[indices[i]] == row[actual[i]])
      indices[i] = actual[i];
  }
}

Replayer::Values Replayer::evaluate(std::span<const int64_t> parts) {
  const bool corrected = std::ranges::any_of(operands_, &Values::corrected);
  const auto attempt = [&](at::Tensor Values::* which) {
    std::vector<at::Tensor> tensors;
    tensors.reserve(operands_.size());
    for (const Values& operand : operands_) tensors.push_back(operand.*which);
    return call_(split_, tensors, {parts[0], std::ssize(parts), parts});
  };
  stop_if_interrupted(*step_.op);
  at::Tensor wide = attempt(&Values::wide);
  if (!wide.defined() && output_.dtype != at::kDouble && call_.dtype == at::kDouble) {
    call_.dtype = at::kFloat;
    wide = attempt(&Values::wide);
  }
  if (!wide.defined()) throw NoReplay(Obstacle::no_wide_kernel, step_.op);
  at::Tensor truth = corrected ? attempt(&Values::truth) : wide;
  // With the true values the op gives another shape, or none: no element is then what it should be.
  if (!truth.defined()) truth = doubles(wide.sizes()).fill_(Magnitudes::kInfinity);
  return {std::move(wide), std::move(truth)};
}

Replayer::Values Replayer::compute(std::span<const int64_t> parts, Correct correct) {
  if (split_.way == Split::Way::folded) return fold(parts[0], correct);
  for (size_t i = 0; i < operands_.size(); ++i) {
    const Cut& cut = split_.inputs[i];
    if (!split_.output.shared && !step_.feeds(step_.inputs[i], output_)) continue;
    // All of a group read the same weight, and each block of a weight the same rows.
    std::vector<int64_t> firsts;
    const Layout layout(cut, step_.inputs[i].strides, step_.inputs[i].offset);
    for (const int64_t part : parts.first(cut.shared ? 1 : split_.product ? parts.size() : 0))
      firsts.push_back(layout.first_of(part));
    if (!firsts.empty() && firsts == operands_[i].firsts) continue;
    operands_[i] =
        i == 0 && split_.window ? read_windows(parts, correct) : read(i, cut, parts, correct);
    operands_[i].firsts = std::move(firsts);
  }
  return evaluate(parts);
}

/// Where the op has chosen a narrower format's limit over a larger operand, puts that operand.
void Replayer::unclip(Values& result, std::span<const int64_t> parts, Correct correct) {
  for (const Value& input : step_.float_inputs()) {
    const size_t i = &input - step_.inputs.data();
    const bool lies_alike = step_.op->maps_elements() || (i == 0 && input.shape == output_.shape);
    if (!lies_alike || !step_.feeds(input, output_) || is_bound(step_, input)) continue;
    const Values operand = read(i, split_.inputs[i], parts, correct);
    for (const auto which : {&Values::wide, &Values::truth}) {
      const at::Tensor chosen = result.*which;
      const at::Tensor& given = operand.*which;
      const at::Tensor other = given.numel() == chosen.numel() ? given.reshape_as(chosen) : given;
      const at::Tensor cut_off =
          chosen.abs().sub(call_.limit->max).abs().le(kIsLimit * call_.limit->max) &
          other.div(chosen).gt(1) & other.isfinite();
      result.*which =
          other.where(input.mask ? cut_off & other.gt(0) : cut_off, chosen).contiguous();
    }
  }
}

Evaluator& Replayer::evaluator(std::optional<Evaluator>& which) {
  if (which) return *which;
  return which.emplace(
      step_, output_, [this](const Value& input) -> const at::Tensor& { return host(input); },
      call_.limit);
}

Replayer::Values Replayer::interpret(std::span<const int64_t> parts, std::span<const double> actual,
                                     Correct correct) {
  const std::vector<int64_t> offsets = output_layout().offsets(parts);
  const auto run = [&](Evaluator& evaluator, Correct corrections) {
    at::Tensor values = doubles(std::ssize(offsets));
    std::ranges::copy(evaluator.run(offsets, actual, corrections), elements_of(values).begin());
    return values;
  };
  Evaluator& on_truth = evaluator(on_true_values_);
  at::Tensor truth = run(on_truth, correct);
  at::Tensor wide = on_truth.corrected() ? run(evaluator(on_actual_values_), {}) : truth;
  return {std::move(wide), std::move(truth)};
}

std::vector<double> Replayer::run_in(at::ScalarType dtype, std::span<const int64_t> parts,
                                     Correct correct, std::function<double(double)> literal) {
  call_.literal = std::move(literal);
  call_.dtype = dtype;
  if (dtype == at::kHalf) call_.limit = nullptr;  // a wider limit would not fit
  std::ranges::fill(operands_, Values());
  on_true_values_.reset();
  std::vector<double> values;
  try {
    run(parts, correct, [&](const Tile& tile) {
      values.insert(values.end(), tile.truth.begin(), tile.truth.end());
    });
  } catch (const NoReplay&) {
    return {};
  }
  for (double& value : values) {  // a copy and a formula are worked out in fp64 all the same
    double stored = 0;
    c10::cast_and_store(output_.floating() ? dtype : at::kDouble, &stored, value);
    value = c10::fetch_and_cast<double>(output_.floating() ? dtype : at::kDouble, &stored);
  }
  return values;
}

const Place* Replayer::origin_of(int64_t offset, c10::function_ref<bool(double)> wrong) {
  if (split_.way != Split::Way::formula) return nullptr;
  return evaluator(on_actual_values_).origin_of(offset, wrong);
}

void Replayer::run_tile(std::span<const int64_t> parts, Correct correct,
                        c10::function_ref<void(const Tile&)> visit) {
  stop_if_interrupted(*step_.op);
  const at::Tensor tensor = nearest(output_);
  const std::vector<int64_t> in_memory =
      Layout(split_.output, tensor.strides(), tensor.storage_offset()).offsets(parts);
  std::vector<double> actual(in_memory.size());
  gather(tensor, in_memory, actual.data());
  Values result = split_.way == Split::Way::moved     ? move(parts, actual, correct)
                  : split_.way == Split::Way::formula ? interpret(parts, actual, correct)
                                                      : compute(parts, correct);
  if (call_.limit != nullptr && output_.floating() && call_.limit->max < limits(output_.dtype).max)
    unclip(result, parts, correct);
  if (result.corrected() && split_.ranks) forgive_ties(result.truth, actual);
  std::vector<int64_t> rows;
  int64_t last_row = -1;
  double last_peak = 0;
  const auto peak_of = [&](size_t i) {
    if (rows.empty()) {
      Shape strides(tensor.strides().begin(), tensor.strides().end());
      if (!strides.empty()) strides.back() = 0;
      rows = Layout(split_.output, strides, tensor.storage_offset()).offsets(parts);
    }
    if (std::exchange(last_row, rows[i]) == rows[i]) return last_peak;
    if (std::ssize(row_peaks_) > kTileElements) row_peaks_.clear();
    const auto [entry, added] = row_peaks_.try_emplace(rows[i]);
    if (added) entry->second = row_peak(tensor, rows[i]);
    return last_peak = entry->second;
  };
  visit({parts, output_layout().offsets(parts), actual, elements_of(result.wide),
         elements_of(result.truth), peak_of});
}

/// The input's rows in the window of each part, and -1 for padding.
std::vector<int64_t> Replayer::rows_under(std::span<const int64_t> parts) const {
  const Window& window = split_.window.value();
  std::vector<int64_t> rows;
  for (const int64_t part : parts) {
    for (int64_t tap = 0; tap < window.taps; ++tap) {
      const int64_t row = part % window.output_rows * window.stride - window.padding + tap;
      rows.push_back(row < 0 || row >= window.input_rows
                         ? -1
                         : part / window.output_rows * window.input_rows + row);
    }
  }
  return rows;
}

/// Each part's window, as an image of its own.
Replayer::Values Replayer::read_windows(std::span<const int64_t> parts, Correct correct) {
  std::vector<int64_t> rows = rows_under(parts);
  const std::vector<int64_t> wanted = rows;
  for (int64_t& row : rows) row = std::max<int64_t>(row, 0);
  Values operand = read(0, split_.inputs[0], rows, correct);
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

Replayer::Values Replayer::fold(int64_t part, Correct correct) {
  const Cut cut = split_.inputs[0].by_element();
  const int64_t length = split_.inputs[0].inner_size();
  const int64_t stretches = (length + tile_ - 1) / tile_;
  std::vector<at::Tensor> wide;
  std::vector<at::Tensor> truth;
  for (int64_t begin = 0; begin < length; begin += tile_) {
    std::vector<int64_t> elements(std::min(tile_, length - begin));
    std::iota(elements.begin(), elements.end(), part * length + begin);
    operands_[0] = read(0, cut, elements, correct);
    const Values partial = evaluate({&part, 1});
    // The last stretch may be shorter, and then counts for less in a mean.
    const double weight =
        split_.averages ? static_cast<double>(std::ssize(elements) * stretches) / length : 1;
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

Replayer::Values Replayer::move(std::span<const int64_t> parts, std::span<const double> actual,
                                Correct correct) {
  const MoveMap& from = move_map();
  Values result{at::empty({std::ssize(parts)}, at::kDouble), {}};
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
