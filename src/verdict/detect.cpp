#include "verdict/detect.h"

#include <algorithm>

#include "scan/tensor.h"
#include "shadow/elements.h"
#include "shadow/replayer.h"
#include "verdict/fused.h"

namespace halfwatch::detail {
namespace {

/// Unless they narrow, or have a small scalar.
constexpr uint64_t kFlushesNothing = kNeverFlushes | kAdds | kGuards | kCopies;

bool narrows(const Step& step, const Value& output) {
  return std::ranges::any_of(step.inputs, [&](const Value& input) {
    return input.floating()
               ? c10::elementSize(input.dtype) > c10::elementSize(output.dtype) ||
                     (input.dtype != output.dtype && c10::elementSize(output.dtype) < 4)
               : step.op->is(kCasts) && input.dtype != at::kBool;
  });
}

bool only_copies(const Step& step, const Value& output) {
  return step.op->is(kCopies) && !narrows(step, output);
}

bool has_scalar(const Step& step, bool (*test)(double)) {
  return std::ranges::any_of(step.scalars(), test);
}

std::optional<double> flushed_scalar(const Step& step, const Limits& format) {
  if (!step.op->is(kAdds | kGuards | kCopies)) return std::nullopt;
  for (const double scalar : step.scalars()) {
    if (scalar != 0 && std::abs(scalar) <= format.min_subnormal / 2) return scalar;
  }
  return std::nullopt;
}

/// A mask that overflows is still a mask. Scores that are multiplied by much could overflow too.
bool mask_overflows(const Step& step, const Value& output, const Stats& stats) {
  const Op& op = *step.op;
  if (!only_neg_inf(stats)) return false;
  if (op.formula != nullptr) return true;
  const auto finite_mask = [](const Value& input) {
    const Stats* operand = input.known();
    return input.storage->mask && (operand == nullptr || peak(*operand) >= kMaskMagnitude);
  };
  const Scalars scalars = step.scalars();
  if (std::ranges::none_of(step.inputs, finite_mask))
    return std::ranges::any_of(scalars,
                               [](double x) { return std::isfinite(x) && x <= -kMaskMagnitude; });
  if (op.is(kAdds | kCopies | kAddsBias | kSoftmax)) return true;
  if (!op.is(kProduct) || op.is(kGrows) || scalars.size() != 1) return false;
  const double factor = op.is(kDivides) ? 1 / scalars[0] : scalars[0];
  return factor > 0 && factor * kMaskMagnitude < limits(output.dtype).max;
}

/// Whether a sum scales one of its terms down, which a format with fp32's range survives.
bool shrinks_a_term(const Step& step, const Limits& format) {
  const auto alpha = has_wide_range(format) ? std::nullopt : step.op->find("alpha");
  return alpha && step.args[*alpha].isScalar() &&
         std::abs(step.args[*alpha].toScalar().toDouble()) < 1;
}

/// Whether there are no more zeros than chance leaves in sums of terms of both signs.
bool zeros_by_chance(int64_t zeros, int64_t rows, int64_t columns) {
  return zeros == 0 || (zeros < std::min(rows, columns) && zeros < kChanceZeros * rows * columns);
}

bool never_flushed(const Step& step, const Value& output, const Stats& stats) {
  const Op& op = *step.op;
  if (op.is(kFlushesNothing))
    return !narrows(step, output) && !shrinks_a_term(step, limits(output.dtype));
  const int64_t row = output.shape.empty() ? 1 : output.shape.back();
  return step.inputs.empty() ||
         (op.is(kMixes) && zeros_by_chance(stats.zeros, stats.numel / row, row));
}

/// The least that a product of non-zero operands can be, or 0 if that is not known.
double least_product(const Step& step, const Value& output) {
  double least = 1;
  const bool divides = step.op->is(kDivides);
  for (const Value& input : step.inputs) {
    if (!step.feeds(input, output) || (!input.floating() && !divides)) continue;
    const Stats* stats = input.known();
    if (stats == nullptr) return 0;
    least *= divides && input.position == 1 ? 1 / peak(*stats) : stats->min_abs;
  }
  for (const double scalar : step.scalars())
    least *= divides ? std::min(1.0, 1 / std::abs(scalar)) : std::min(1.0, std::abs(scalar));
  return step.op->is(kGrows | kPole) && !divides ? 0 : least;
}

/// Whether a product of matrices is zero only in rows whose own operands are, as padding
/// is, and where chance has it.
bool zero_lines_explain(const Step& step, const Value& output, const Stats& stats) {
  if (step.inputs.size() != 2 || step.op->is(kAddsBias) || output.shape.size() < 2) return false;
  const at::Tensor left = on_host(intact(step, step.inputs[0]));
  if (!left.defined() || left.dim() < 2) return false;
  const int64_t rows = left.numel() / left.size(-1);
  const int64_t zero_rows = rows_below(left, limits(left.scalar_type()).min_subnormal);
  const int64_t row = output.shape.back();
  const int64_t explained = zero_rows * (stats.numel / rows);
  return zeros_by_chance(stats.zeros - explained, (stats.numel - explained) / row, row);
}

/// With fp32's range, it takes an exponential or extreme operands to reach zero.
bool far_from_flushing(const Operands& operands, const Value& output) {
  constexpr double kModerate = 1e10;  // three such factors still fit
  Step& step = operands.step;
  const Op& op = *step.op;
  if (!has_wide_range(limits(output.dtype)) || op.is(kPositive | kGrows) ||
      (op.is(kGentle) && op.is(kPointwise)))
    return false;
  const auto moderate = [&](double size) {
    return !(size != 0 && (size < 1 / kModerate || size > kModerate));
  };
  return std::ranges::all_of(
             step.scalars(),
             [&](double x) { return op.is(kNormalizes) || moderate(std::abs(x)); }) &&
         std::ranges::all_of(step.float_inputs(), [&](Value& input) {
           const Stats* stats =
               step.feeds(input, output) && !input.mask ? operands.covering(input) : nullptr;
           return stats == nullptr || (moderate(stats->min_abs) && moderate(peak(*stats)));
         });
}

bool zeros_explained(const Operands& operands, const Value& output, const Stats& stats) {
  Step& step = operands.step;
  const Op& op = *step.op;
  if (op.is(kPositive)) return false;
  if (op.is(kProduct | kCasts) && least_product(step, output) > flush_limit(limits(output.dtype)))
    return true;
  if (op.is(kMatmul) && zero_lines_explain(step, output, stats)) return true;
  if (!op.is(kPointwise) && !all_zero(stats)) return false;
  bool all = true;
  for (Value& input : step.float_inputs()) {
    if (!step.feeds(input, output)) continue;
    const bool scan = all_zero(stats) || input.known() != nullptr;
    const Stats* operand = scan ? operands.exactly(input) : nullptr;
    const bool as_many =
        operand != nullptr && share(operand->zeros, *operand) == share(stats.zeros, stats);
    // A zero bias explains nothing, but a zero factor does.
    const bool factor = op.is(kProduct | kScalesGradient)
                            ? !op.is(kPole) || input.position == 0
                            : op.is(kMixes) && input.shape.size() > 1 && !op.is(kAddsBias);
    if (as_many && factor) return true;
    all &= as_many;
  }
  return all;
}

void detect_zeros(const Operands& operands, const Value& output, bool shortcuts, Signs& signs) {
  Step& step = operands.step;
  const Op& op = *step.op;
  if (op.formula != nullptr) return fused::detect_zeros(operands, output, signs);
  const Stats& stats = output.ticket.stats.value();
  if (stats.zeros > 0) signs.flushed_scalar = flushed_scalar(step, *signs.format);
  signs.flushes = signs.flushed_scalar.has_value();
  if (op.is(kNormalizes) && !step.inputs.empty()) {
    // If the sum of squares overflows, a row comes out as the bias alone.
    const Stats* operand = step.inputs[0].known();
    signs.hides = operand != nullptr && peak(*operand) > kSquaresOverflow;
    const bool reduced = output.shape.empty() || output.shape.size() < step.inputs[0].shape.size();
    signs.inside = signs.hides || stats.zeros >= (reduced ? 1 : output.shape.back());
  }
  if (!signs.flushes && (stats.zeros == 0 || never_flushed(step, output, stats) ||
                         far_from_flushing(operands, output)))
    return;
  if (!replayable(step) ||
      (!signs.flushes && shortcuts && zeros_explained(operands, output, stats))) {
    signs.inside = signs.hides;
    return;
  }
  signs.flushes = true;
  signs.inside |= all_zero(stats);
  if (op.is(kPointwise | kPositive | kGrows)) return;
  double least = HUGE_VAL;
  double most = 0;
  for (Value& input : step.float_inputs()) {
    const Stats* operand = signs.inside ? operands.covering(input) : input.known();
    if (operand == nullptr || peak(*operand) == 0) continue;
    least = std::min(least, peak(*operand));
    most = std::max(most, peak(*operand));
  }
  signs.noise = kWideNoise * std::min(least, most);
  const bool cancels = op.is(kMixes | kReduces | kBackward);
  signs.kernel_noise = cancels ? kKernelNoise * most : kKernelNoise * std::min(most, 1.0);
}

}  // namespace

bool only_moves_zeros(const Op& op, Arguments args, const Stats& output) {
  return op.is(kFlushesNothing) && !op.is(kCasts | kPole | kNormalizes) && op.formula == nullptr &&
         !all_zero(output) && std::ranges::none_of(scalars_of(op, args), [&](double scalar) {
           return std::abs(scalar) < 1 && (scalar != 0 || op.is(kAdds));
         });
}

bool explained(const Operands& operands, const Value& output) {
  Step& step = operands.step;
  if (step.op->formula != nullptr) return fused::explained(operands, output);
  const Stats& stats = output.ticket.stats.value();
  bool nan = false;
  double infinite_share = 0;
  for (Value& input : step.float_inputs()) {
    const Stats* operand = input.storage->mask ? operands.covering(input) : input.known();
    if (operand == nullptr || !step.feeds(input, output)) continue;
    nan |= operand->nan > 0;
    infinite_share += share(infinite(*operand), *operand);
  }
  if (step.op->is(kCopies | kPointwise) && !step.op->is(kGuards) &&
      has_scalar(step, [](double x) { return std::isinf(x); }))
    infinite_share = 1;
  if (stats.nan > 0 && !nan) return false;
  const bool keeps_count = step.op->is(kPointwise | kAddsBias) && !only_copies(step, output);
  if (step.op->is(kMixes) && !keeps_count) return infinite(stats) == 0;
  return infinite(stats) == 0 ||
         (keeps_count ? share(infinite(stats), stats) <= infinite_share * (1 + 1e-9)
                      : infinite_share > 0);
}

Signs detect(const Operands& operands, const Value& output, bool mask, bool shortcuts) {
  Signs signs;
  if (!output.floating()) return signs;
  Step& step = operands.step;
  const Op& op = *step.op;
  const Stats& stats = output.ticket.stats.value();
  signs.format = &limits(output.dtype);
  signs.peak = peak(stats);
  signs.mixes = op.is(kMixes | kAttention | kNormalizes) ||
                (op.is(kSoftmax | kBackward) && !op.is(kPointwise | kCopies));
  signs.mask = mask;
  if (non_finite(stats) > 0 && !explained(operands, output)) {
    signs.mask_overflows = mask && mask_overflows(step, output, stats);
    const Stats* only = step.inputs.size() == 1 ? step.inputs[0].known() : nullptr;
    signs.honest_pole = op.is(kPole) && !op.is(kProduct | kGrows) && only_neg_inf(stats) &&
                        only != nullptr && only->numel == stats.numel &&
                        only->zeros == stats.neg_inf && !step.inputs[0].storage->damage;
    signs.non_finite = !signs.mask_overflows && !signs.honest_pole;
    const bool pole = op.is(kPole) && !has_scalar(step, [](double x) { return x > 0; });
    const uint64_t inside = op.formula != nullptr ? op.formula->all_traits : 0;
    signs.grows =
        (op.is(kGrows) || (inside & (kGrows | kPole)) == kGrows || output.dtype == at::kDouble) &&
        !pole;
  }
  if (c10::elementSize(output.dtype) == 1 && signs.peak == signs.format->max &&
      !step.inputs.empty() && !only_copies(step, output)) {
    signs.saturates = !op.is(kCasts) || operands.peak_of(step.inputs[0]) > kSaturation * signs.peak;
  }
  detect_zeros(operands, output, shortcuts, signs);
  return signs;
}

Cause classify_singularity(const Operands& operands, const Op& op, const Value& output,
                           bool replayed) {
  Step& step = operands.step;
  const Stats& stats = output.ticket.stats.value();
  if (has_scalar(step, [](double x) { return std::isnan(x); })) return Cause::nan_literal;
  bool infinite_operand = has_scalar(step, [](double x) { return std::isinf(x); });
  if (step.op->formula != nullptr) infinite_operand = fused::meets_infinity(step);
  bool zero_operand = has_scalar(step, [](double x) { return x == 0; });
  for (Value& input : step.float_inputs()) {
    const Stats* operand = operands.exactly(input);
    infinite_operand |= operand != nullptr && infinite(*operand) > 0;
    zero_operand |= operand == nullptr || operand->zeros > 0;
  }
  if (infinite_operand && stats.nan > 0)
    return op.is(kSoftmax) ? Cause::masked_row : Cause::infinite_operand;
  if (infinite_operand && op.is(kMixes)) return Cause::literal_inf_summed;
  const bool positive_power = op.is(kGrows) && has_scalar(step, [](double x) { return x > 0; });
  const bool pole = op.is(kPole) && !positive_power && (zero_operand || !op.is(kProduct | kGrows));
  // Some fp8 formats have no Inf, and a weighted sum can meet both infinities.
  const bool overflow_shows =
      infinite(stats) > 0 || c10::elementSize(output.dtype) == 1 || op.is(kMixes);
  if (!replayed && !pole && overflow_shows) return Cause::overflow;
  return stats.nan > 0 ? Cause::domain : Cause::pole;
}

bool can_leave_range(const Step& step) {
  const Op& op = *step.op;
  const Scalars scalars = step.scalars();
  for (const Value& output : step.float_inputs()) {
    if (!op.parameters[output.position].written) continue;
    if (op.formula != nullptr && !op.formula->loads(output.position)) continue;
    const Limits& format = limits(output.dtype);
    if (flushed_scalar(step, format) || narrows(step, output) || shrinks_a_term(step, format))
      return true;
    double most = 0;
    for (const double scalar : scalars)
      most = std::max(most, std::isinf(scalar) ? 0 : std::abs(scalar));
    if (most > format.max) return true;
    if (op.is(kCopies | kGuards) || (op.is(kGentle) && op.is(kNeverFlushes))) continue;
    if (!op.is(kAdds | kProduct) || op.is(kPole | kForeach)) return true;
    const bool adds = op.is(kAdds);
    double reach = adds ? most : std::max(most, 1.0);
    for (const Value& input : step.inputs) {
      const Stats* stats = input.known();
      if (stats == nullptr && input.dtype != at::kBool) return true;
      const double size = stats == nullptr ? 1 : input.storage->mask && adds ? 0 : peak(*stats);
      reach = adds ? reach + size * std::max(most, 1.0) : reach * size;
    }
    if (reach > format.max || (!adds && !(least_product(step, output) > flush_limit(format))))
      return true;
  }
  return false;
}

}  // namespace halfwatch::detail
