#include "shadow/replayer.h"

#include <ATen/ops/empty.h>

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

bool replayable(const Step& step) {
  if (step.op->formula != nullptr) return !step.opaque && step.op->formula->replayable;
  return !step.opaque && (step.recorded || repeatable(*step.op, step.args));
}

Replayer::Replayer(const Step& step, const Value& output, int64_t budget, bool wide_limits,
                   bool in_parts)
    : step_(step),
      output_(output),
      budget_(budget),
      tile_(std::clamp<int64_t>(budget / (4 * kBytesPerElement), 1, kTileElements)),
      wide_limits_(wide_limits),
      operands_(step.inputs.size()) {
  if (!replayable(step)) throw NoReplay(Obstacle::not_repeatable, step_.op);
  if (step.op->formula != nullptr) {
    split_ = by_formula(step, output);
    return;
  }
  int64_t elements = output.numel;
  for (const Value& input : step.inputs) elements += input.numel;
  const bool whole =
      !in_parts && !step.recorded && !step.op->is(kRanks) && elements * kBytesPerElement <= budget;
  split_ = whole ? unsplit(step, output) : split(step, output, tile_);
  const Footprint most = footprint([](size_t /*input*/) { return true; });
  if ((most.shared + most.each) * kBytesPerElement > budget)
    split_ = split_further(step, output, std::move(split_));
}

const at::Tensor& Replayer::host(const Value& value) {
  at::Tensor& tensor = on_host_[&value];
  if (!tensor.defined()) tensor = on_host(intact(step_, value));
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

Parts Replayer::reading(size_t input, c10::function_ref<void(Parts&)> mark) {
  const Value& value = step_.inputs[input];
  if (split_.call == Split::Call::formula) return Parts(parts(), /*all=*/true);
  const bool moved = split_.call == Split::Call::moved;
  const Window* window = input == 0 && split_.window ? &*split_.window : nullptr;
  if (moved && !value.floating()) throw NoReplay(Obstacle::over_budget, step_.op);
  Parts marked(moved               ? value.numel
               : window != nullptr ? value.shape[0] * window->input_rows
                                   : parts());
  mark(marked);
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
  return reading(input, [&](Parts& found) {
    find(host(step_.inputs[input]), split_.inputs[input], wanted, found);
  });
}

Parts Replayer::in_input(size_t input, const Patches& patches) {
  const Value& value = step_.inputs[input];
  return reading(input, [&](Parts& found) {
    Layout(split_.inputs[input], value.strides, value.offset).for_each_run([&](const auto& run) {
      patches.for_each(run.offset, run.stride, run.count, [&](int64_t i, uint16_t /*source*/) {
        found.add(run.part + i * run.part_stride);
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
      split_.call == Split::Call::folded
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

Replayer::Operand Replayer::read(size_t input, const Cut& cut, std::span<const int64_t> parts,
                                 Correct correct) {
  const Value& value = step_.inputs[input];
  const at::Tensor& tensor = host(value);
  Shape shape(split_.leading, 1);
  if (cut.shared) {
    parts = parts.first(1);
  } else {
    shape.push_back(std::ssize(parts));
  }
  for (const Axis& axis : cut.inner) shape.push_back(axis.size);

  Operand operand{doubles(shape), {}, parts[0] / split_.group};
  const std::span<double> values = elements_of(operand.wide);
  const Layout in_memory(cut, tensor.strides(), tensor.storage_offset());
  if (cut.shared) {  // LibTorch converts a block of weights faster
    Shape strides(split_.leading, 0);
    for (const Axis& axis : cut.inner)
      strides.push_back(axis.dim == Axis::kBroadcast ? 0 : tensor.stride(axis.dim));
    operand.wide.copy_(tensor.as_strided(shape, strides, in_memory.first_of(parts[0])));
  } else {
    gather(tensor, in_memory.offsets(parts), values.data());
  }
  operand.truth = operand.wide;
  if (correct[input]) {
    at::Tensor truth = operand.wide.clone();
    if (correct[input](Layout(cut, value.strides, value.offset).offsets(parts), elements_of(truth)))
      operand.truth = std::move(truth);
  }

  const bool bound = step_.op->is(kGuards) && value.position > 0 && value.numel == 1;
  if (wide_limits_ && value.floating() && (value.mask || bound)) {
    const double at_limit =
        kAtLimit * limits(output_.floating() && bound ? output_.dtype : value.dtype).max;
    const std::span<double> corrected = elements_of(operand.truth);
    for (size_t i = 0; i < values.size(); ++i) {
      if (bound ? std::abs(values[i]) >= at_limit
                : corrected[i] == values[i] && values[i] <= -at_limit)
        corrected[i] = values[i] *= kWiden;
    }
  }
  return operand;
}

void Replayer::adapt(std::vector<c10::IValue>& args, std::span<const int64_t> parts) const {
  const Op& op = *step_.op;
  const bool one_item = op.is(kForeach) && !split_.output.shared;
  for (size_t i = 0; i < args.size(); ++i) {
    c10::IValue& arg = args[i];
    if (arg.isDevice()) arg = at::Device(at::kCPU);
    if (wide_limits_ && op.is(kGuards) && output_.floating() && op.parameters[i].number &&
        arg.isScalar() &&
        std::abs(arg.toScalar().toDouble()) >= kAtLimit * limits(output_.dtype).max) {
      arg = arg.toScalar().toDouble() * kWiden;
    }
    if (one_item && arg.isList()) {
      c10::impl::GenericList one(arg.toList().elementType());
      one.push_back(arg.toListRef()[output_.position]);
      arg = one;
    } else if (one_item && op.parameters[i].name == "scalars" && arg.isTensor()) {
      arg = arg.toTensor().narrow(0, output_.position, 1);
    }
  }
  if (split_.window) {
    c10::IValue& padding = args[op.find("padding").value()];
    std::vector<int64_t> sizes = padding.toIntVector();
    sizes.resize(output_.shape.size() - 2, sizes[0]);
    sizes[0] = 0;
    padding = sizes;
  }
  if (split_.call == Split::Call::along_dim) {
    c10::IValue& dim = args[op.find("dim").value()];
    std::vector<int64_t> inner(split_.inputs[0].inner.size());
    std::iota(inner.begin(), inner.end(), 1);
    if (const auto sizes = op.find("input_sizes"))
      args[*sizes] = std::vector{std::ssize(parts), split_.output.inner_size()};
    dim = dim.isInt() ? c10::IValue(1) : c10::IValue(inner);
  }
  if (const auto dim = op.find("dim");
      dim && split_.call == Split::Call::folded && !args[*dim].isNone())
    args[*dim] = args[*dim].isInt() ? c10::IValue(0) : c10::IValue(std::vector<int64_t>{0});
  if (const auto groups = op.find("num_groups"); groups && split_.call == Split::Call::channels)
    args[*groups] = 1;
  if (split_.call == Split::Call::attention && args[op.find("is_causal").value()].toBool()) {
    const int64_t keys = split_.inputs[1].inner[0].size;
    const at::Tensor seen = at::empty({1, 1, std::ssize(parts), keys}, at::kBool);
    bool* next = seen.mutable_data_ptr<bool>();
    for (const int64_t part : parts) {
      for (int64_t key = 0; key < keys; ++key) *next++ = key <= part % split_.group;
    }
    c10::IValue& mask = args[op.find("attn_mask").value()];
    mask = !mask.isTensor() || !mask.toTensor().defined() ? seen
           : mask.toTensor().is_floating_point()
               ? mask.toTensor().masked_fill(~seen, -Magnitudes::kInfinity)
               : mask.toTensor().logical_and(seen);
    args[op.find("is_causal").value()] = false;
  }
}

/// The output's elements, or an undefined tensor if the op gives another number of them.
at::Tensor Replayer::call(std::span<const int64_t> parts, at::Tensor Operand::* which) {
  if (split_.call == Split::Call::none) {
    const at::Tensor& values = operands_[0].*which;
    return output_.floating()           ? values
           : output_.dtype == at::kBool ? values.ne(0).to(at::kDouble)
                                        : values.trunc();
  }
  const Op& op = *step_.op;
  const bool whole = split_.output.shared;
  auto args =
      wide_arguments(step_, wide_, [&](const Value* input, const at::Tensor& given, size_t place) {
        const bool partial = input != nullptr && split_.call == Split::Call::folded;
        const at::ScalarType dtype =
            given.is_floating_point() || partial ? wide_ : given.scalar_type();
        if (input == nullptr) {
          if (whole) return at::empty(given.sizes(), dtype);
          return at::empty({place == 0 && op.parameters[0].written ? std::ssize(parts) : 0},
                           dtype);  // an `out` is resized
        }
        const at::Tensor& values = operands_[input - step_.inputs.data()].*which;
        if (!values.defined()) return given;  // another item of a list, which adapt() leaves out
        return values.to(dtype, /*non_blocking=*/false, /*copy=*/op.parameters[place].written);
      });
  adapt(args, parts);
  const std::vector<at::Tensor> results = call_op(op, args);
  const size_t ordinal = op.is(kForeach) && !whole ? 0 : output_.position;
  if (ordinal >= results.size() || !is_plain(results[ordinal]) ||
      results[ordinal].numel() != std::ssize(parts) * split_.output.inner_size()) {
    return {};
  }
  return results[ordinal].to(at::kDouble).contiguous();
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

Replayer::Operand Replayer::evaluate(std::span<const int64_t> parts) {
  const bool corrected = std::ranges::any_of(operands_, &Operand::corrected);
  const auto attempt = [&](at::Tensor Operand::* which) {
    try {
      return call(parts, which);
    } catch (const std::exception&) {
      return at::Tensor();
    }
  };
  at::Tensor wide = attempt(&Operand::wide);
  if (!wide.defined() && output_.dtype != at::kDouble &&
      std::exchange(wide_, at::kFloat) != at::kFloat)
    wide = attempt(&Operand::wide);
  if (!wide.defined()) throw NoReplay(Obstacle::no_wide_kernel, step_.op);
  at::Tensor truth = corrected ? attempt(&Operand::truth) : wide;
  // With the true values the op gives another shape, or none: no element is then what it should be.
  if (!truth.defined()) truth = doubles(wide.sizes()).fill_(Magnitudes::kInfinity);
  return {std::move(wide), std::move(truth)};
}

Replayer::Operand Replayer::compute(std::span<const int64_t> parts, Correct correct) {
  if (split_.call == Split::Call::folded) return fold(parts[0], correct);
  for (size_t i = 0; i < operands_.size(); ++i) {
    const Cut& cut = split_.inputs[i];
    if (!split_.output.shared && !step_.feeds(step_.inputs[i], output_)) continue;
    if (cut.shared && operands_[i].group == parts[0] / split_.group) continue;
    operands_[i] =
        i == 0 && split_.window ? read_windows(parts, correct) : read(i, cut, parts, correct);
  }
  return evaluate(parts);
}

Evaluator& Replayer::evaluator(std::optional<Evaluator>& which) {
  if (which) return *which;
  return which.emplace(
      step_, output_, [this](const Value& input) -> const at::Tensor& { return host(input); },
      wide_limits_);
}

Replayer::Operand Replayer::interpret(std::span<const int64_t> parts,
                                      std::span<const double> actual, Correct correct) {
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

const Place* Replayer::origin_of(int64_t offset, c10::function_ref<bool(double)> wrong) {
  if (split_.call != Split::Call::formula) return nullptr;
  return evaluator(on_actual_values_).origin_of(offset, wrong);
}

void Replayer::run_tile(std::span<const int64_t> parts, Correct correct,
                        c10::function_ref<void(const Tile&)> visit) {
  const at::Tensor& tensor = host(output_);
  const std::vector<int64_t> in_memory =
      Layout(split_.output, tensor.strides(), tensor.storage_offset()).offsets(parts);
  std::vector<double> actual(in_memory.size());
  gather(tensor, in_memory, actual.data());
  const Operand result = split_.call == Split::Call::moved     ? move(parts, actual, correct)
                         : split_.call == Split::Call::formula ? interpret(parts, actual, correct)
                                                               : compute(parts, correct);
  if (result.corrected() && step_.op->is(kRanks) &&
      (output_.position == 1 || step_.op->short_name().starts_with("arg")))
    forgive_ties(result.truth, actual);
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
  visit({output_layout().offsets(parts), actual, elements_of(result.wide),
         elements_of(result.truth), peak_of});
}

}  // namespace halfwatch::detail
