#include "shadow/dense_replayer.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include <numeric>

#include "shadow/each.h"
#include "trace/keep.h"

namespace halfwatch::detail {
namespace {

/// An element takes its value, its true one and about as many temporaries.
constexpr int64_t kDenseBytes = 4 * sizeof(double);
/// On the host a thread's share of a tile fits its cache. On a GPU its kernels outweigh their
/// launches.
constexpr int64_t kHostTile = int64_t{1} << 15;
constexpr int64_t kDeviceTile = int64_t{1} << 20;

/// Puts the axes of a split by element in the order in which the output lies in memory.
void order_by_memory(Split& split, const Value& output) {
  const Axes axes = split.output.parts;
  const auto alike = [&](const Cut& cut) {
    return cut.shared || cut.parts.empty() ||
           std::ranges::equal(cut.parts, axes, {}, &Axis::size, &Axis::size);
  };
  if (!split.output.inner.empty() || !std::ranges::all_of(split.inputs, alike)) return;
  std::vector<size_t> order(axes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t i) {
    return axes[i].size > 1 ? output.strides[axes[i].dim] : 0;
  });
  const auto reorder = [&](Cut& cut) {
    const Axes before = cut.parts;
    for (size_t i = 0; !cut.shared && i < before.size(); ++i) cut.parts[i] = before[order[i]];
  };
  reorder(split.output);
  std::ranges::for_each(split.inputs, reorder);
}

}  // namespace

std::unique_ptr<DenseReplayer> DenseReplayer::of(const Step& step, const Value& output,
                                                 const Limits* limit, int64_t budget,
                                                 Operands operands) {
  const auto is_odd = [&](const Value& input) {
    const bool widens = limit != nullptr && (input.mask || is_bound(step, input));
    return widens || (input.device != output.device && !input.shape.empty());
  };
  if (!step.replayable() || step.inputs.empty() || !output.whole ||
      std::ranges::any_of(step.inputs, is_odd))
    return nullptr;
  const int64_t tile =
      std::clamp<int64_t>(budget / (kRowsShare * kDenseBytes), 1,
                          output.device.is_cpu() ? kHostTile * at::get_num_threads() : kDeviceTile);
  const StepCall call(step, output);
  const auto fits = [&](const Split& split) {
    int64_t elements = split.output.inner_size() + split.scratch / 4;
    for (const Cut& cut : split.inputs) elements += split.product ? 0 : cut.inner_size();
    return elements * kDenseBytes <= budget;
  };
  Split split = step.model().split(call, kAnyTile).value_or(unsplit(call));
  if (!fits(split) && !split.product) split = step.model().split(call, tile).value_or(split);
  if ((split.way != Split::Way::call && split.way != Split::Way::copy) || split.window ||
      !fits(split))
    return nullptr;
  if (step.op->maps_elements() || split.way == Split::Way::copy) order_by_memory(split, output);
  return std::unique_ptr<DenseReplayer>(new DenseReplayer(
      {step, output, limit, output.device}, std::move(split), tile, std::move(operands)));
}

DenseReplayer::DenseReplayer(PartCall call, Split split, int64_t tile, Operands operands)
    : call_(std::move(call)),
      step_(call_.step),
      split_(std::move(split)),
      tile_(tile),
      operands_(std::move(operands)),
      shared_(step_.inputs.size(), {-1, {}}) {}

bool DenseReplayer::in_memory_order() const {
  int64_t below = 1;
  const Axes axes = join({split_.output.parts, split_.output.inner});
  for (const Axis& axis : axes | std::views::reverse) {
    if (axis.size > 1 && call_.output.strides[axis.dim] * axis.step != below) return false;
    below *= axis.size;
  }
  return true;
}

/// How many parts in a row fill a stretch of the output's memory, with the next ones after it.
int64_t DenseReplayer::parts_in_a_stretch() const {
  int64_t parts = split_.parts;
  for (const Axis& axis : split_.output.parts) {
    const int64_t elements = parts / axis.size * split_.output.inner_size();
    if (axis.size > 1 && call_.output.strides[axis.dim] * axis.step != elements) break;
    parts /= axis.size;
  }
  return parts;
}

int64_t DenseReplayer::tile_at(int64_t part) const {
  int64_t each = split_.output.inner_size() + split_.scratch;
  for (const Cut& cut : split_.inputs)
    each = std::max(each, cut.shared || split_.product ? 0 : cut.inner_size());
  const bool shares_much = std::ranges::any_of(
      split_.inputs, [&](const Cut& cut) { return cut.shared && cut.inner_size() > tile_; });
  int64_t most = std::clamp<int64_t>(tile_ * (shares_much ? kRowsShare : 1) / each, 1,
                                     split_.group - part % split_.group);
  // It fills the inner axes, and stays within the next, so that it is a view of the output.
  int64_t below = 1;
  for (const Axis& axis : split_.output.parts | std::views::reverse) {
    if (part % axis.size != 0 || most < axis.size)
      return below * std::min(most, axis.size - part % axis.size);
    below *= axis.size;
    part /= axis.size;
    most /= axis.size;
  }
  return below;
}

at::Tensor DenseReplayer::tensor_of(const Value& value) const {
  at::Tensor tensor = intact(step_, value);
  if (!tensor.defined()) throw NoReplay(Obstacle::operand_lost, step_.op);
  return tensor;
}

Block DenseReplayer::block_in(const Value& value, const Cut& cut, const Selection& parts) const {
  const at::Tensor tensor = tensor_of(value);
  return {cut, tensor.strides(), tensor.storage_offset(), parts};
}

DenseReplayer::Share DenseReplayer::share_of(size_t input, const Selection& parts) const {
  const Value& value = step_.inputs[input];
  const Cut& cut = split_.inputs[input];
  Block held = block_in(value, cut, parts);
  return {input, held,
          value.saved.defined() ? Block(cut, value.strides, value.offset, parts) : held};
}

/// They are worked out in the order of memory, which a gradient's transpose is not read in.
Estimate DenseReplayer::truth_of(const Share& share, const at::Tensor& actual) const {
  const Truth& truth = operands_.truths[share.input];
  const std::optional<Block> transposed = share.in_storage.transposed();
  if (!transposed) return truth(share.in_storage, actual);
  const auto [values, slack] = truth(*transposed, actual.t());
  return {values.t(), slack.defined() ? slack.t() : slack};
}

Estimate DenseReplayer::read(const Share& share, bool corrected) const {
  const at::Tensor given = share.held.read(tensor_of(step_.inputs[share.input]));
  if (corrected && operands_.truths[share.input]) return truth_of(share, in_fp64(given));
  return {given.is_floating_point() || split_.way == Split::Way::copy ? in_fp64(given) : given};
}

at::Tensor DenseReplayer::errors_in(size_t input, const Selection& parts, int64_t first,
                                    int64_t count) const {
  const Share share = share_of(input, parts).narrowed(0, first, count);
  const at::Tensor actual = read(share, /*corrected=*/false).values;
  const Estimate truth = truth_of(share, actual);
  const at::Tensor errors =
      each([](const auto& a, const auto& b) { return abs(a - b); }, truth.values, actual);
  return truth.slack.defined() ? errors.add_(truth.slack) : errors;
}

at::Tensor DenseReplayer::call(std::vector<at::Tensor> operands, const Selection& parts) const {
  for (at::Tensor& values : operands) {
    for (int64_t d = 0; values.defined() && d < split_.leading; ++d) values = values.unsqueeze(0);
  }
  const at::Tensor values = call_(split_, operands, parts);
  if (!values.defined()) throw NoReplay(Obstacle::no_wide_kernel, step_.op);
  return values.reshape({parts.count, -1});
}

Estimate DenseReplayer::evaluate(std::span<const Estimate> operands, const Selection& parts) {
  stop_if_interrupted(*step_.op);
  std::vector<at::Tensor> tensors;
  std::vector<size_t> unsure;
  bool at_corners = step_.op->is_monotone(step_.args) && call_.output.floating();
  for (size_t i = 0; i < operands.size(); ++i) {
    tensors.push_back(operands[i].values);
    if (!operands[i].slack.defined()) continue;
    unsure.push_back(i);
    at_corners &=
        step_.inputs[i].floating() && !step_.handling(step_.inputs[i]).any(Handling::pole);
  }
  const at::Tensor values = call(tensors, parts);
  if (unsure.empty()) return {values};
  const double carried = std::min(operands_.carried, kWideLimit);
  at::Tensor slack = at::zeros_like(values);
  constexpr size_t kMostUnsure = 4;
  at_corners &= unsure.size() <= kMostUnsure;
  for (size_t corner = 0; at_corners && corner < size_t{1} << unsure.size(); ++corner) {
    for (size_t bit = 0; bit < unsure.size(); ++bit) {
      const Estimate& operand = operands[unsure[bit]];
      tensors[unsure[bit]] =
          operand.values.add(operand.slack, ((corner >> bit) & 1U) != 0 ? 1 : -1);
    }
    slack.clamp_min_(call(tensors, parts).sub(values).abs_().nan_to_num_(carried, carried));
  }
  if (at_corners) return {values, slack.clamp_max_(carried)};
  for (const size_t i : unsure) {
    const int64_t count = split_.inputs[i].shared ? 1 : parts.count;
    slack.clamp_min_(operands[i].slack.reshape({count, -1}).amax(1, true).sign_().mul_(carried));
  }
  return {values, slack};
}

Estimate DenseReplayer::run(const Selection& parts, bool corrected) {
  if (split_.product) return multiply(parts, corrected);
  std::vector<Estimate> operands(step_.inputs.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!split_.output.shared && !step_.feeds(step_.inputs[i], call_.output)) continue;
    auto& [group, kept] = shared_[i];
    const bool keeps = split_.inputs[i].shared && (corrected || !operands_.truths[i]);
    if (keeps && group != parts.first / split_.group) {
      kept = read(share_of(i, parts), corrected);
      group = parts.first / split_.group;
    }
    operands[i] = keeps ? kept : read(share_of(i, parts), corrected);
  }
  return evaluate(operands, parts);
}

bool DenseReplayer::lies_like_operands() const {
  const Value& output = call_.output;
  return split_.output.inner.empty() && !split_.by_item &&
         std::ranges::all_of(step_.inputs, [&](const Value& input) {
           const at::Tensor tensor = tensor_of(input);
           return input.shape.empty() ||
                  (input.shape == output.shape && input.strides == output.strides &&
                   input.offset == 0 && tensor.strides().equals(output.strides));
         });
}

std::optional<Estimate> DenseReplayer::values_of(const Block& block, int64_t& room) {
  if (!lies_like_operands() || call_.output.shape.empty()) return from_stretch(block, room);
  std::vector<Estimate> operands;
  Shape shape;
  for (size_t i = 0; i < step_.inputs.size(); ++i) {
    const bool number = step_.inputs[i].shape.empty();
    Estimate& operand = operands.emplace_back(
        read(number ? share_of(i, {0, 1}) : Share{i, block, block}, /*corrected=*/true));
    if (number) continue;
    shape = Shape(operand.values.sizes());
    operand.values = operand.values.flatten();
    if (operand.slack.defined()) operand.slack = operand.slack.flatten();
  }
  if (shape.empty()) return from_stretch(block, room);
  const auto [values, slack] = evaluate(operands, {0, block.numel()});
  return Estimate{values.reshape(shape), slack.defined() ? slack.reshape(shape) : slack};
}

std::optional<Estimate> DenseReplayer::from_stretch(const Block& block, int64_t& room) {
  constexpr int64_t kBytes = 2 * sizeof(double);
  const int64_t end = block.end();
  if (end > call_.output.numel) return std::nullopt;
  const int64_t held = stretch_.values.defined() ? stretch_.values.numel() : 0;
  if (block.begin() < begin_ || end > begin_ + held) {
    const int64_t each = split_.output.inner_size();
    int64_t first = block.begin() / each;
    int64_t last = (end - 1) / each;
    // Blocks that skip most of their stretch overlap, and would each work it out again.
    if (end - block.begin() > 4 * std::max(block.numel(), each)) {
      first = first / split_.group * split_.group;
      last = (last / split_.group + 1) * split_.group - 1;
    } else if (split_.product) {  // each run reads all of the weight
      last = std::max(last, first + tile_at(first) - 1);
    }
    const int64_t together = parts_in_a_stretch();
    first = first / together * together;
    last = (last / together + 1) * together - 1;
    const int64_t count = (last - first + 1) * each;
    if ((count - held) * kBytes > room) return std::nullopt;
    room -= (count - held) * kBytes;
    stretch_ = {};
    Estimate all{at::empty({count}, at::device(call_.device).dtype(at::kDouble))};
    for (int64_t part = first, size = 0; part <= last; part += size) {
      size = std::min(tile_at(part), last + 1 - part);
      const Estimate some = run({part, size});
      const Block place(split_.output, call_.output.strides, 0, {part, size});
      place.write(all.values, -first * each, some.values);
      if (some.slack.defined() && !all.slack.defined()) all.slack = at::zeros_like(all.values);
      if (some.slack.defined()) place.write(all.slack, -first * each, some.slack);
    }
    stretch_ = std::move(all);
    begin_ = first * each;
  }
  return Estimate{block.read(stretch_.values, -begin_),
                  stretch_.slack.defined() ? block.read(stretch_.slack, -begin_) : at::Tensor()};
}

}  // namespace halfwatch::detail
