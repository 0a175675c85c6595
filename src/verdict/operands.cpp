// What an op read: from the records, from a fresh scan, or as the wide values behind it.

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>
#include <fmt/format.h>

#include <algorithm>

#include "hook/quiet.h"
#include "report/words.h"
#include "scan/summary.h"
#include "scan/tensor.h"
#include "verdict/judge.h"

namespace halfwatch::detail {
namespace {

bool shows(const Taint& taint, const Stats& stats) {
  if (taint.form == Taint::Form::special) return non_finite(stats) > 0;
  return taint.form == Taint::Form::saturated || stats.zeros > 0;
}

/// Zeros and -Inf where masks go, or a lone infinity to fill with.
bool is_mask(const Op& op, const Stats& stats) {
  if (stats.nan > 0) return false;
  if (stats.numel == 1 && op.is(kCopies | kGuards) && !op.is(kCasts)) return true;
  const bool takes_masks = !op.handle || op.is(kAdds | kCopies | kSoftmax | kAddsBias);
  return takes_masks && only_neg_inf(stats) && peak(stats) == 0;
}

/// With no true values to go by: the least that would have overflowed, or what was flushed.
at::Tensor stand_in(const at::Tensor& operand, const Taint& taint) {
  const at::Tensor values = operand.to(at::kDouble);
  if (taint.form == Taint::Form::zeroed) return values.masked_fill(values == 0, taint.lost);
  const double least =
      std::min(limits(operand.scalar_type()).max * 1.001, limits(Format::fp64).max);
  return values.nan_to_num(least, least, -least);
}

}  // namespace

/// Statistics of the operand, or of a clean storage that it is part of, without a scan.
const Stats* Judge::known(const Value& input) {
  if (input.ticket.stats) return &*input.ticket.stats;
  const Storage& storage = *input.storage;
  if (!storage.stats || storage.dtype != input.dtype) return nullptr;
  const bool same = storage.stats->numel == input.numel && storage.stats_offset == input.offset;
  return same || (storage.stats_whole && non_finite(*storage.stats) == 0) ? &*storage.stats
                                                                          : nullptr;
}

/// Null if there is no record of the operand and it has been overwritten or let go.
const Stats* Judge::measure(Step& step, Value& input, bool afresh) {
  const Stats* recorded = known(input);
  if (input.ticket.stats || (recorded != nullptr && recorded->numel == input.numel && !afresh)) {
    return recorded;
  }
  const at::Tensor tensor = intact(step, input);
  if (!tensor.defined()) return recorded;
  input.ticket.stats = scanner_.scan(tensor);
  note_outside(input);
  return &*input.ticket.stats;
}

void Judge::note_outside(const Value& input) {
  Storage& storage = *input.storage;
  if (storage.writer != nullptr && storage.stats) return;
  storage.keep(input.ticket.stats, input.dtype, input.offset, input.whole);
}

/// Each carrier's taint is held, and the caller releases it.
Judge::Carriers Judge::find_carriers(Step& step, bool spoiled) {
  bool explained = false;
  for (const Value& input : step.inputs) {
    if (input.ticket.stats) note_outside(input);
    const Stats* stats = known(input);
    explained |= input.storage->taint || (stats != nullptr && non_finite(*stats) > 0);
  }
  Carriers carriers;
  if (!explained && !spoiled) return carriers;
  for (Value& input : step.inputs) {
    const Storage& storage = *input.storage;
    const Stats* stats = known(input);
    // Memory can change behind the watch's back, so records alone neither accuse nor clear it.
    const bool doubtful = stats != nullptr && non_finite(*stats) > 0 && !storage.taint &&
                          input.tensor.defined() && input.tensor.is_cpu();
    const bool afresh = doubtful || !explained;
    if (storage.taint || afresh || (spoiled && stats == nullptr))
      stats = measure(step, input, afresh);
    TaintPtr taint = storage.taint;
    if (taint && stats != nullptr && !shows(*taint, *stats)) {
      taint->passed_over = true;
      continue;
    }
    if (taint && stats == nullptr) stats = &taint->stats;
    if (!taint && stats == nullptr && spoiled && storage.unwritten && !step.outputs.empty())
      stats = &step.outputs[0].ticket.stats.value();
    if (!taint && stats != nullptr && non_finite(*stats) > 0)
      taint = taint_from_outside(step, input, *stats);
    if (!taint) continue;
    hold(taint);
    carriers.push_back({&input, std::move(taint), *stats});
  }
  return carriers;
}

/// For Inf or NaN that no watched op made. Null if the op only moves unwritten memory about.
Judge::TaintPtr Judge::taint_from_outside(Step& step, Value& input, const Stats& stats) {
  const Storage& storage = *input.storage;
  if (storage.unwritten &&
      (step.op->is(kMoves) || (step.op->is(kCopies) && step.op->is(kMutates)))) {
    return nullptr;
  }
  auto taint = std::make_shared<Taint>(Taint{.stats = stats});
  if (is_mask(*step.op, stats)) return taint;
  const TensorSummary operand = describe_operand(step, input);
  const std::string what = operand.name.empty() ? "it" : fmt::format("operand '{}'", operand.name);
  if (storage.unwritten) {
    taint->origin =
        originate(step, Kind::uninitialized,
                  fmt::format("{} holds memory from empty() that no op has written", what));
  } else {
    taint->origin =
        originate(step, Kind::bad_input,
                  fmt::format("{} already held {}, from {}", what, specials(stats), operand.from));
    taint->origin->finding.received = storage.received;
    taint->origin->excluded |= storage.excluded;
  }
  return taint;
}

/// Runs the op in fp64, on the carriers' true values if there are any. Empty if that cannot be
/// done.
Judge::Wide Judge::replay(Step& step, const Carriers& carriers) {
  int64_t budget = options_.replay_bytes;
  for (const Value& output : step.outputs) budget -= output.numel * int64_t{sizeof(double)};
  if (!step.args_whole || budget < 0) return {};
  const auto substitute = [&](const at::Tensor& operand) -> at::Tensor {
    const auto is_it = [&](const Value& value) { return value.tensor.is_same(operand); };
    const auto* input = std::ranges::find_if(step.inputs, is_it);
    if (input == step.inputs.end()) return operand;  // it has no elements
    const auto* carrier =
        std::ranges::find_if(carriers, [&](const Carrier& one) { return is_it(*one.value); });
    const Taint* taint =
        carrier != carriers.end() && carrier->taint->origin ? carrier->taint.get() : nullptr;
    if (taint != nullptr && taint->shadow) return taint->shadow->view(operand);
    const at::Tensor values = intact(step, *input);
    return taint != nullptr && values.defined() ? stand_in(values, *taint) : values;
  };
  return try_op(*step.op, widen(*step.op, step.args, at::kDouble, budget, substitute));
}

/// Whether a plan has the output's true values, which fp32 may not hold either.
bool Judge::held_by_plan(const Step& step, const Value& output) {
  if (!step.planned.defined() || is_exact(step.planned)) return step.widened;
  const Stats planned = scanner_.scan(step.planned);
  const Stats& narrow = output.ticket.stats.value();
  return non_finite(narrow) > 0
             ? non_finite(planned) < non_finite(narrow)
             : non_finite(planned) == 0 && (narrow.zeros == 0 || planned.zeros < narrow.zeros ||
                                            peak(planned) > peak(narrow));
}

/// Only the faulty elements take the wide values, so that ordinary rounding is not held against it.
void Judge::keep_shadow(Taint& taint, const at::Tensor& narrow, const at::Tensor& wide) {
  if (!narrow.defined() || !wide.defined()) return;
  const auto bytes =
      static_cast<int64_t>(storage_of(narrow)->nbytes() / narrow.itemsize() * sizeof(double));
  if (shadow_bytes_ + bytes > options_.replay_bytes) return;
  const at::Tensor values = narrow.to(at::kDouble);
  const at::Tensor sound = (values.abs() < limits(narrow.scalar_type()).max) & (values != 0);
  taint.shadow.emplace(narrow, at::where(sound, values, wide));
  shadow_bytes_ += taint.shadow->bytes();
}

at::Tensor counterpart(const std::vector<at::Tensor>& wide, const Value& output) {
  if (output.position >= wide.size()) return {};
  const at::Tensor& tensor = wide[output.position];
  const bool fits =
      tensor.is_floating_point() && is_plain(tensor) && tensor.sizes().equals(output.shape);
  return fits ? tensor.to(at::kDouble) : at::Tensor();
}

Deviation deviation(const at::Tensor& narrow, const at::Tensor& wide) {
  constexpr double kTolerance = 0.05;
  constexpr double kTinyInRow = 1e-3;
  const Limits& format = limits(narrow.scalar_type());
  // Down among the subnormals, zero is as good an answer as the format has.
  const double floor = 4 * format.min_normal;
  const at::Tensor got = narrow.to(at::kDouble);
  const at::Tensor want =
      at::where(wide.isnan(), got, wide).clamp(-limits(Format::fp64).max, limits(Format::fp64).max);
  const at::Tensor size = want.abs();
  const at::Tensor row = size.dim() == 0 ? size : size.amax(-1, /*keepdim=*/true);
  const at::Tensor error = (got - want).abs();
  const at::Tensor wrong = (error > row * std::max(kTolerance, format.epsilon)) & (error > floor);
  const at::Tensor zeroed = (got == 0) & (want != 0);
  const auto any = [](const at::Tensor& mask) { return mask.any().item<bool>(); };
  return {.wrong = any(wrong),
          .wrong_non_zero = any(wrong & (got != 0)),
          .zeroed = any(zeroed),
          .lost = any(zeroed & (size > floor) & (size > row * kTinyInRow)),
          .largest_zeroed = (size * zeroed).max().item<double>()};
}

std::optional<double> flushed_scalar(const Step& step, const Limits& format) {
  for (const double scalar : scalars_of(*step.op, step.args)) {
    if (scalar != 0 && std::abs(scalar) <= format.min_subnormal / 2) return scalar;
  }
  return std::nullopt;
}

}  // namespace halfwatch::detail
