#include "verdict/detect.h"

#include <algorithm>

#include "scan/tensor.h"
#include "shadow/replay.h"

namespace halfwatch::detail {
namespace {

bool narrows(const Step& step, const Value& output) {
  return std::ranges::any_of(step.float_inputs(), [&](const Value& input) {
    return input.dtype != output.dtype &&
           limits(input.dtype).min_subnormal < limits(output.dtype).min_subnormal;
  });
}

bool is_exact_for(const Step& step, const Value& output) {
  return step.op->keeps_small_values(step.args) && !narrows(step, output);
}

bool has_scalar(const Step& step, bool (*test)(double)) {
  return std::ranges::any_of(step.scalars(), test);
}

bool any_handling(const Step& step, unsigned flags) {
  return std::ranges::any_of(step.inputs,
                             [&](const Value& input) { return step.handling(input).any(flags); });
}

/// Whether there are no more zeros than chance leaves in sums of terms of both signs.
bool zeros_by_chance(int64_t zeros, int64_t elements, int64_t columns) {
  return elements > kLargeSum && zeros < std::min(elements / columns, columns) &&
         zeros < kChanceZeros * elements;
}

/// The largest magnitude in the op's operands, on a side where its output has less.
double cut_off(const ObservedCall& call, const Stats& output) {
  double most = 0;
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Range operand = call.inputs[i]->floating() ? call.range(i) : point(0);
    most = std::max({most, operand.high > output.max ? operand.high : 0,
                     operand.low < output.min ? -operand.low : 0});
  }
  return most;
}

/// Whether one of the values that the op chooses among is the limit of a narrower format.
bool chooses_a_limit(const ObservedCall& call) {
  for (size_t i = 0; call.op.may_cut_off() && i < call.args.size(); ++i) {
    const double size = call.op.parameters[i].dtype ? 0 : call.at(i).peak();
    const Limits* const format = limit_near(0, size);
    if (format != nullptr && std::abs(size / format->max - 1) <= kIsLimit &&
        format->max < limits(call.output.dtype).max)
      return true;
  }
  return false;
}

/// A count may accuse: whether the output has more -Inf than its operands can have brought.
bool mask_overflows(const Step& step, const Value& output, const Range& range) {
  const Stats stats = stats_of(output);
  double brought = 0;
  for (const Value& input : step.float_inputs()) {
    if (const Stats* operand = input.known()) brought += share(infinite(*operand), *operand);
  }
  return output.mask && range.mask_peak > limits(output.dtype).max &&
         (range.infinite ? share(stats.neg_inf, stats) > brought * (1 + 1e-9) && brought > 0
                         : stats.neg_inf > 0);
}

}  // namespace

std::optional<Proof> no_new_overflow(const Step& step, const Value& output, const Range& range) {
  const Stats stats = stats_of(output);
  const double limit = limits(output.dtype).max;
  const auto copied_nan = [&](const Value& input) {
    const Stats* operand = input.known();
    return operand != nullptr && operand->nan > 0 && step.handling(input).any(Handling::copies);
  };
  const bool of_mask = range.mask_peak > limit;
  const bool accounted = range.pole ? !range.infinite && !of_mask
                         : of_mask  ? stats.pos_inf == 0 && output.mask
                                    : range.infinite;
  if ((stats.nan > 0 && std::ranges::none_of(step.float_inputs(), copied_nan)) ||
      (infinite(stats) > 0 && !accounted))
    return std::nullopt;
  return Proof::by_bound(range.peak(), limit);
}

Signs Detector::detect(const Value& output) {
  Signs signs;
  const ObservedCall call(observed_, output);
  signs.impossible_draw = step_.model().drew_the_impossible(call);
  if (!output.floating()) return signs;
  const Stats& stats = output.ticket.stats.value();
  signs.format = &limits(output.dtype);
  const Op* const source = step_.inputs.empty() ? nullptr : step_.inputs[0].storage->writer;
  signs.scale = step_.op->gives_probabilities(source) ? 1 : 0;
  signs.peak = std::max(peak(stats), signs.scale);
  signs.mixes = step_.model().mixes(*step_.op);
  signs.mask = output.mask;
  if (non_finite(stats) > 0) {
    const Range range = call.result();
    // Only a replay finds the pole inside a fused kernel.
    const bool proved = may_skip_replay() && !(range.pole && step_.op->formula != nullptr) &&
                        no_new_overflow(step_, output, range);
    if (mask_overflows(step_, output, range)) signs.masks_below = -range.peak();
    signs.non_finite = !proved;
    signs.pole = proved && range.pole && infinite(stats) > 0;
    signs.grows = (output.dtype == at::kDouble || any_handling(step_, Handling::grows)) &&
                  !any_handling(step_, Handling::pole);
  }
  signs.flushes = !no_flush(call, output, signs);
  signs.hides = !sound_inside(call, output, signs);
  signs.inside = signs.hides || (signs.flushes && all_zero(stats) && step_.replayable());
  if (signs.flushes || signs.inside) set_noise(signs);
  detect_limit(call, output, signs);
  return signs;
}

/// An output at the limit of fp8 may be saturated, and so may one that is clamped at any limit.
void Detector::detect_limit(const ObservedCall& call, const Value& output, Signs& signs) const {
  const Stats stats = stats_of(output);
  const bool fp8 = c10::elementSize(output.dtype) == 1;
  const bool fused = step_.op->formula != nullptr;
  const bool clamps = any_handling(step_, Handling::clamps);
  if (step_.inputs.empty() || !(fp8 || clamps || step_.op->may_cut_off())) return;
  const bool clips = !fp8 && !fused;
  const Limits* const format = clips ? limit_near(stats.min, stats.max) : signs.format;
  if (format == nullptr || peak(stats) < kAtLimit * format->max) return;
  if (clips && (format->max >= signs.format->max || !(clamps || chooses_a_limit(call)))) return;
  const double most = clips                         ? cut_off(call, stats)
                      : fused || !may_skip_replay() ? HUGE_VAL
                                                    : call.result().peak();
  signs.saturates = !(fused && output.mask) && !Proof::by_bound(most, kSaturation * format->max);
  signs.clips = clips && (clamps || signs.saturates);
  if (signs.clips) signs.format = format;
}

std::optional<Proof> Detector::no_flush(const ObservedCall& call, const Value& output,
                                        Signs& signs) const {
  const Stats& stats = output.ticket.stats.value();
  const Limits& format = *signs.format;
  const bool cancels = signs.mixes && signs.scale == 0;
  // In fp8 nearly every tensor has subnormals, and in a weighted sum they come of cancellation. In
  // those they count only if they are most of the tensor, or on the host all of a row.
  if (peak(stats) < kMostlySubnormal * format.min_normal) {
    signs.coarse = format.min_normal;
  } else if (output.dtype == at::kHalf && stats.min_abs < coarse_limit(format) &&
             (!cancels || (!on_gpu(output) && stats.zeros < output.shape.back() &&
                           !observed_.rows_reach(output, coarse_limit(format))))) {
    signs.coarse = coarse_limit(format);
  }
  if (!(stats.min_abs < signs.coarse)) signs.coarse = 0;
  if (signs.coarse == 0 && stats.zeros == 0) return Proof::by_absence(stats.zeros);

  for (const double scalar :
       stats.zeros > 0 && step_.op->is(kExact) ? step_.scalars() : Scalars()) {
    if (scalar != 0 && std::abs(scalar) <= format.min_subnormal / 2) signs.flushed_scalar = scalar;
  }
  if (signs.flushed_scalar || !may_skip_replay()) return std::nullopt;
  const double lost = is_exact_for(step_, output) ? 0 : flush_limit(format);
  if (const auto nothing = Proof::by_bound(lost, 0)) return nothing;
  const int64_t row = output.shape.empty() ? 1 : output.shape.back();
  const auto by_chance = [&](int64_t known) {
    return cancels && signs.coarse == 0 &&
           zeros_by_chance(stats.zeros - known, stats.numel - known, row);
  };
  if (by_chance(0)) return Proof::assumed(Assumption::cancellation);
  const Range range = call.result();
  if (!step_.replayable() && range.zero) return Proof::assumed(Assumption::sealed_kernel);
  const auto exact = static_cast<int64_t>(range.zeros);
  if (auto none = Proof::by_absence(stats.zeros - exact); none && signs.coarse == 0) return none;
  if (by_chance(exact)) return Proof::assumed(Assumption::cancellation);
  return Proof::by_bound(std::max(signs.coarse, 2 * flush_limit(format)), range.least);
}

std::optional<Proof> Detector::sound_inside(const ObservedCall& call, const Value& output,
                                            Signs& signs) {
  if (!step_.replayable() || step_.inputs.empty()) return Proof::assumed(Assumption::sealed_kernel);
  const Inner inner = step_.model().inner(call);
  const bool fp16 = output.dtype == at::kHalf && step_.op->formula == nullptr;
  if (inner == Inner::fits && (shortcuts_ || !fp16)) return Proof::assumed(Assumption::wide_inside);
  signs.only_flushes_inside = inner == Inner::may_flush;
  if (!fp16) return std::nullopt;
  if (!fails_in_fp16_) fails_in_fp16_ = fails_in_fp16(step_, budget_);
  if (fails_in_fp16_->empty())
    return inner == Inner::fits ? std::optional(Proof::assumed(Assumption::wide_inside))
                                : std::nullopt;
  return Proof::by_replay((*fails_in_fp16_)[&output - step_.outputs.data()] ? Harm::now
                                                                            : Harm::none);
}

/// What is left of a cancellation is no true value.
void Detector::set_noise(Signs& signs) const {
  if (step_.op->is(kPointwise | kProbabilities) || any_handling(step_, Handling::grows)) return;
  double least = HUGE_VAL;
  double most = 0;
  for (Value& input : step_.float_inputs()) {
    const Stats* operand = signs.inside ? observed_.covering(input) : input.known();
    if (operand == nullptr || peak(*operand) == 0 || input.mask) continue;
    least = std::min(least, peak(*operand));
    most = std::max(most, peak(*operand));
  }
  const bool fused = step_.op->formula != nullptr;
  signs.noise = fused ? 0 : kWideNoise * std::min(least, most);
  const bool confirmed = signs.hides && fails_in_fp16_ && !fails_in_fp16_->empty();
  signs.kernel_noise =
      confirmed ? 0 : kKernelNoise * (signs.hides || fused ? std::min(most, 1.0) : most);
}

Cause classify_singularity(const Observed& observed, const Op& op, const Value& output,
                           bool replayed) {
  Step& step = observed.step;
  const Stats& stats = output.ticket.stats.value();
  if (has_scalar(step, [](double x) { return std::isnan(x); })) return Cause::nan_literal;
  bool infinite_operand =
      has_scalar(step, [](double x) { return std::isinf(x); }) ||
      (op.formula == nullptr && &op != step.op && ObservedCall(observed, output).result().infinite);
  for (Value& input : step.float_inputs()) {
    const Stats* operand = observed.exactly(input);
    infinite_operand |= operand != nullptr && infinite(*operand) > 0;
  }
  if (infinite_operand && stats.nan > 0)
    return op.is(kSoftmax) ? Cause::masked_row : Cause::infinite_operand;
  const bool summed = any_handling(step, Handling::mixes_mask);
  if (infinite_operand && summed) return Cause::literal_inf_summed;
  // Some fp8 formats have no Inf, and a weighted sum can meet both infinities.
  const bool overflow_shows = infinite(stats) > 0 || c10::elementSize(output.dtype) == 1 || summed;
  if (!replayed && overflow_shows &&
      !(any_handling(step, Handling::pole) && ObservedCall(observed, output).result().pole))
    return Cause::overflow;
  return stats.nan > 0 ? Cause::domain : Cause::pole;
}

bool can_leave_range(Step& step) {
  const Observed records(step, nullptr);
  return std::ranges::any_of(step.float_inputs(), [&](Value output) {
    const Formula* formula = step.op->formula;
    if (!step.op->parameters[output.position].written ||
        (formula != nullptr && !formula->loads(output.position)))
      return false;
    output.position = output.item;
    const ObservedCall call(records, output);
    const Range range = call.result();
    const Limits& format = limits(output.dtype);
    return range.peak() > format.max || range.pole || step.model().inner(call) != Inner::fits ||
           (step.handling(step.inputs[0]).any(Handling::clamps) &&
            limit_near(range.low, range.high) != nullptr) ||
           chooses_a_limit(call) ||
           !(is_exact_for(step, output) ||
             range.least > std::max(coarse_limit(format), format.min_normal));
  });
}

}  // namespace halfwatch::detail
