#include "verdict/fused.h"

#include <algorithm>

#include "core/formula.h"
#include "trace/estimate.h"

namespace halfwatch::detail::fused {
namespace {

/// An outside operand is not, if it is much larger than the output, as an embedding's table is.
bool worth_scanning(const Step& step, const Value& input) {
  constexpr int64_t kAlwaysScanned = 8192;
  return input.floating() && (input.storage->writer != nullptr ||
                              input.numel <= std::max(kAlwaysScanned, 4 * step.outputs[0].numel));
}

Estimate scanned_estimate(const Operands& operands, std::span<const Bound> bounds = {}) {
  Step& step = operands.step;
  return estimate(step, [&](size_t i) {
    Value& input = step.inputs[i];
    const bool scan = worth_scanning(step, input);
    const Bound bound = bounds.empty() ? Bound() : bounds[i];
    return Known{scan ? operands.covering(input) : input.known(), bound.error, bound.zeros_only};
  });
}

/// Whether a scatter has left as few zeros as it can, as when it fills a cache.
bool wrote_no_zero(const Step& step, const Stats& stats) {
  const Formula& formula = *step.op->formula;
  const auto* target = std::ranges::find(step.inputs, formula.target, &Value::position);
  if (!formula.scatter || target == step.inputs.end()) return false;
  const Instruction& count = formula.instructions[formula.scatter->count];
  const double points =
      count.code == Instruction::Code::size ? step.args[count.argument].toDouble() : count.constant;
  const Stats* before = target->known();
  return before != nullptr && before->numel == stats.numel && before->zeros - stats.zeros == points;
}

}  // namespace

bool explained(const Operands& operands, const Value& output) {
  Step& step = operands.step;
  const Stats& stats = output.ticket.stats.value();
  Stats brought;
  bool any_sign = false;  // an infinity that is no mask's may have been negated
  for (Value& input : step.float_inputs()) {
    const Stats* operand = input.storage->mask ? operands.covering(input) : input.known();
    if (operand == nullptr) continue;
    accumulate(brought, *operand);
    any_sign |= infinite(*operand) > 0 && !input.storage->mask;
  }
  if (stats.nan > 0 && brought.nan == 0) return false;
  if (stats.pos_inf > 0 && brought.pos_inf == 0 && !any_sign) return false;
  return stats.neg_inf == 0 || meets_infinity(step);
}

bool meets_infinity(const Step& step) { return estimate(step).infinite; }

bool may_hide_infinity(const Step& step, const Value& input) {
  const Formula* formula = step.op->formula;
  return formula != nullptr && (formula->traits[input.position] & kPole) != 0 &&
         stats_of(step.outputs[0]).zeros > 0 && worth_scanning(step, input);
}

void detect_zeros(const Operands& operands, const Value& output, Signs& signs) {
  Step& step = operands.step;
  const Stats& stats = output.ticket.stats.value();
  double most = 0;
  for (const Value& input : step.float_inputs()) {
    const Stats* operand = input.mask ? nullptr : input.known();
    if (operand == nullptr) continue;
    most = std::max(most, peak(*operand));
    signs.hides |= peak(*operand) > kSquaresOverflow && output.dtype != at::kDouble &&
                   (step.op->formula->traits[input.position] & kPole) != 0;
  }
  signs.kernel_noise = kKernelNoise * std::min(most, 1.0);
  signs.inside = signs.hides;
  if (stats.zeros == 0 || wrote_no_zero(step, stats)) return;
  const Estimate result = scanned_estimate(operands);
  signs.flushes = result.least <= flush_limit(*signs.format);
  const int64_t row = output.shape.empty() ? 1 : output.shape.back();
  signs.inside |= signs.flushes && (all_zero(stats) || (result.narrowed && stats.zeros >= row));
}

std::optional<Bound> carry(const Operands& operands, std::span<const Bound> bounds) {
  const Estimate result = scanned_estimate(operands, bounds);
  if (!std::isfinite(result.error)) return std::nullopt;
  return Bound{result.error, result.zeros_only};
}

uint64_t traits_on(const Step& step, const Value& input, const Stats& held, const Stats& output) {
  if (step.op->formula == nullptr) return step.op->traits;
  const uint64_t traits = step.op->formula->traits[input.position];
  // Arithmetic keeps a NaN, and an infinity unless it has a limit. Else the element was not used.
  const bool nan_unused = held.nan == 0 || (output.nan == 0 && (traits & kCleansNan) == 0);
  const bool infinity_unused =
      infinite(held) == 0 || (non_finite(output) == 0 && (traits & (kLimits | kPole)) == 0);
  return traits | kProduct | (nan_unused && infinity_unused ? uint64_t{kReplaces} : 0);
}

}  // namespace halfwatch::detail::fused
