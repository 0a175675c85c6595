// Outputs that look wrong although no operand did.

#include <ATen/TensorOperators.h>
#include <fmt/format.h>

#include <algorithm>

#include "hook/quiet.h"
#include "report/words.h"
#include "scan/summary.h"
#include "scan/tensor.h"
#include "verdict/judge.h"

namespace halfwatch::detail {
namespace {

constexpr std::string_view kFromRecords = " (judged from the records, without a replay)";

/// Far enough past an fp8 limit that rounding does not explain it.
constexpr double kSaturation = 1.1;
/// Scores this low were masked, not computed.
constexpr double kMasked = -1e4;

bool is_fp8(const Value& value) { return c10::elementSize(value.dtype) == 1; }

std::shared_ptr<Taint> start(std::shared_ptr<Origin> origin, const Value& output,
                             Taint::Form form = Taint::Form::special) {
  return std::make_shared<Taint>(
      Taint{.origin = std::move(origin), .form = form, .stats = output.ticket.stats.value()});
}

bool has_scalar(const Step& step, bool (*test)(double)) {
  return std::ranges::any_of(scalars_of(*step.op, step.args), test);
}

double largest_of(const at::Tensor& wide) { return peak(stats(wide)); }

bool narrows(const Step& step, const Value& output) {
  return std::ranges::any_of(step.inputs, [&](const Value& input) {
    return limits(input.dtype).max > limits(output.dtype).max;
  });
}

}  // namespace

Judge::TaintPtr Judge::born(Step& step, Value& output, bool infinite_operands) {
  const Op& op = *step.op;
  const Stats& stats = output.ticket.stats.value();
  if (op.is(kCopies | kPointwise) || step.inputs.empty()) {
    if (has_scalar(step, [](double x) { return std::isnan(x); })) {
      auto origin = originate(step, Kind::nan, "NaN was passed in as a number");
      origin->sentinel = true;
      return start(std::move(origin), output);
    }
    const bool literal = has_scalar(step, [](double x) { return std::isinf(x); });
    if (literal) return born_of_pole(step, output, /*infinite_operands=*/true);
  }
  // Masks that add up are the commonest overflow, and a sum has no pole to tell it from.
  if (op.is(kAdds) && only_neg_inf(stats))
    return overflowed(step, output, {}, Taint::Form::special);

  // Healthy models take the logarithm of zero, and the records show that without a replay.
  const Stats* argument = step.inputs.size() == 1 ? known(step.inputs[0]) : nullptr;
  if (op.is(kPole) && !op.is(kProduct | kGrows) && only_neg_inf(stats) && argument != nullptr &&
      argument->numel == stats.numel && argument->zeros == stats.neg_inf &&
      !narrows(step, output)) {
    return born_of_pole(step, output, infinite_operands);
  }

  const at::Tensor wide = counterpart(replay(step), output);
  if (wide.defined()) {
    const int64_t unsound = non_finite(scanner_.scan(wide));
    if (unsound < non_finite(stats)) {
      const auto epsilon = flushed_scalar(step, limits(output.dtype));
      if (!epsilon || largest_of(wide) > limits(output.dtype).max || is_fp8(output)) {
        return overflowed(step, output, wide, Taint::Form::special);
      }
      return start(originate(step, Kind::underflow,
                             fmt::format("the scalar {} is zero in {}", number(*epsilon),
                                         dtype_name(output.dtype))),
                   output);
    }
  }
  // Without a replay that tells, the table and the operands' records decide.
  const bool zero_operand = std::ranges::any_of(step.inputs,
                                                [&](Value& input) {
                                                  const Stats* operand = measure(step, input);
                                                  return operand == nullptr || operand->zeros > 0;
                                                }) ||
                            has_scalar(step, [](double x) { return x == 0; });
  const bool needs_zero = op.is(kProduct | kGrows);
  const bool positive_power = op.is(kGrows) && has_scalar(step, [](double x) { return x > 0; });
  const bool pole = op.is(kPole) && (!needs_zero || zero_operand) && !positive_power;
  const bool unbounded = wide.defined() ? op.is(kGrows) || output.dtype == at::kDouble
                                        : !op.is(kCopies) || narrows(step, output);
  const bool overflow_shows =
      infinite(stats) > 0 || (!wide.defined() && (is_fp8(output) || op.is(kMixes)));
  const bool may_be_new =
      !infinite_operands || (!wide.defined() && op.is(kPointwise) && stats.nan == 0);
  if (overflow_shows && unbounded && may_be_new && !pole) {
    return overflowed(step, output, {}, Taint::Form::special);
  }
  return born_of_pole(step, output, infinite_operands);
}

/// The op gives Inf or NaN for these operands in any precision.
Judge::TaintPtr Judge::born_of_pole(Step& step, Value& output, bool infinite_operands) {
  const Stats& stats = output.ticket.stats.value();
  if (infinite_operands && stats.nan == 0) {
    if (!step.op->is(kMixes) || only_neg_inf(stats)) return start(nullptr, output);
    return start(originate(step, Kind::bad_input, "an operand was filled with a literal Inf"),
                 output);
  }
  for (Value& input : step.inputs) {
    const std::shared_ptr<Origin>& flush = input.storage->flush;
    if (!flush || infinite_operands || !step.op->is(kPole)) continue;
    const Stats* operand = measure(step, input);
    if (operand != nullptr && operand->zeros == 0) continue;
    TaintPtr taint = start(flush, output);
    taint->trail = flush->trail;
    taint->trail.push_back(record_of(step));
    flush->snapshot = snapshot(step);
    return taint;
  }
  const char* reason = "the op has no value for some of its operands, in any precision";
  if (stats.nan == 0)
    reason = "an operand is at a pole of the op, so the result is infinite in any precision";
  if (infinite_operands) {
    reason = step.op->is(kSoftmax) ? "a whole row is masked with -Inf"
                                   : "an infinite operand met a zero, or another infinity";
  }
  auto origin = originate(step, Kind::nan, reason);
  origin->exact = stats.nan == 0;
  return start(std::move(origin), output);
}

Judge::TaintPtr Judge::overflowed(Step& step, Value& output, const at::Tensor& wide,
                                  Taint::Form form) {
  const Limits& format = limits(output.dtype);
  const std::string limit = fmt::format("the {} limit of {}", format.name, number(format.max));
  std::string reason =
      fmt::format("the result is past {}{}", limit, step.op->is(kAdds) ? "" : kFromRecords);
  if (wide.defined()) {
    const double largest = largest_of(wide);
    reason = largest > format.max
                 ? fmt::format("true maximum {} is {:.3g}x {}", number(largest),
                               largest / format.max, limit)
                 : fmt::format("the true maximum {} fits, but a value inside the op did not",
                               number(largest));
  }
  TaintPtr taint = start(originate(step, Kind::overflow, std::move(reason)), output, form);
  taint->carried = held_by_plan(step, output);
  keep_shadow(*taint, intact(step, output), wide);
  return taint;
}

Judge::TaintPtr Judge::finite_suspect(Step& step, Value& output) {
  const Op& op = *step.op;
  const Stats& stats = output.ticket.stats.value();
  const Limits& format = limits(output.dtype);
  if (is_fp8(output) && peak(stats) == format.max && !step.inputs.empty() &&
      (!op.is(kCopies) || narrows(step, output))) {
    const Quiet quiet;
    const at::Tensor wide = counterpart(replay(step), output);
    const Stats* operand = wide.defined() ? nullptr : measure(step, step.inputs[0]);
    const double largest = wide.defined()                        ? largest_of(wide)
                           : operand != nullptr && op.is(kCasts) ? peak(*operand)
                                                                 : 0;
    if (largest > kSaturation * format.max)
      return overflowed(step, output, wide, Taint::Form::saturated);
  }
  if (op.is(kNormalizes) && !step.inputs.empty()) {
    // These kernels sum squares in fp32; if that overflows, a row comes out as the bias alone.
    const Stats* operand = known(step.inputs[0]);
    const bool huge = operand != nullptr && peak(*operand) > 1e17;
    if (huge || stats.zeros >= (output.shape.empty() ? 1 : output.shape.back()) ||
        (output.shape.size() < step.inputs[0].shape.size() && stats.zeros > 0)) {
      const Quiet quiet;
      const at::Tensor wide = counterpart(replay(step), output);
      const at::Tensor narrow = intact(step, output);
      const bool wrong =
          wide.defined() && (narrow.defined() ? deviation(narrow, wide).wrong : huge);
      return wrong ? collapsed(step, output, wide) : nullptr;
    }
  }
  if (stats.zeros > 0) {
    const bool takes_scalar = op.is(kPointwise | kCopies);
    const auto scalar = takes_scalar ? flushed_scalar(step, format) : std::nullopt;
    if (scalar || (!step.inputs.empty() && (all_zero(stats) || op.is(kShrinks)))) {
      const Quiet quiet;
      return lost_to_zero(step, output, scalar);
    }
  }
  if (peak(stats) > format.max * near_miss_ && !is_fp8(output) && !step.inputs.empty() &&
      (!op.is(kCopies | kGuards) || narrows(step, output))) {
    note_near_miss(step, reach_of(stats, format.max) * format.max, format);
  }
  return nullptr;
}

void Judge::note_near_miss(Step& step, double largest, const Limits& format) {
  if (largest <= format.max * near_miss_ || largest >= format.max) return;
  const Quiet quiet;
  ledger_.note(
      originate(step, Kind::near_miss,
                fmt::format("{} leaves {:.2f} bits below the {} limit of {}", number(largest),
                            std::log2(format.max / largest), format.name, number(format.max))));
}

Judge::TaintPtr Judge::collapsed(Step& step, Value& output, const at::Tensor& wide) {
  auto origin =
      originate(step, Kind::collapse,
                fmt::format("the true result, up to {}, fits in {}: a value inside the op did not",
                            number(largest_of(wide)), dtype_name(output.dtype)));
  convict(origin, {}, fmt::format("the output {}", damage(output.ticket.stats.value())));
  return start(std::move(origin), output, Taint::Form::zeroed);
}

/// Null if the zeros are honest, or if nothing shows that they are not.
Judge::TaintPtr Judge::lost_to_zero(Step& step, Value& output,
                                    std::optional<double> flushed_scalar) {
  const Op& op = *step.op;
  const Stats& stats = output.ticket.stats.value();
  const Limits& format = limits(output.dtype);
  const bool scales = op.is(kProduct | kPositive | kGrows | kMixes | kCasts);
  double operand_peak = 0;
  bool dense_operands = !has_scalar(step, [](double x) { return x == 0; });
  if (!flushed_scalar) {
    if (op.is(kAdds) || (op.is(kCopies) && !narrows(step, output))) return nullptr;
    double zero_share = 0;
    for (Value& input : step.inputs) {
      const Stats* operand = measure(step, input);
      // A zero bias explains nothing, but a zero factor does.
      const bool factor = !op.is(kPositive) && (!op.is(kMixes) || input.shape.size() > 1);
      if (operand != nullptr && all_zero(*operand) && scales && factor) return nullptr;
      zero_share += operand == nullptr ? 1 : factor ? share(operand->zeros, *operand) : 0;
      operand_peak = std::max(operand_peak, operand != nullptr ? peak(*operand) : 0);
    }
    dense_operands &= op.is(kPointwise | kMixes) ? zero_share < 1 : zero_share == 0;
  }

  const at::Tensor wide = counterpart(replay(step), output);
  const at::Tensor narrow = intact(step, output);
  std::string reason =
      fmt::format("the result is below the smallest {} value{}", format.name, kFromRecords);
  double lost = format.min_subnormal / 4;
  if (wide.defined() && (narrow.defined() || all_zero(stats))) {
    lost = largest_of(narrow.defined() ? wide.masked_fill(narrow.to(at::kDouble) != 0, 0) : wide);
    // What is left of a cancellation in fp64 is no true value.
    constexpr double kNoise = 1e-12;
    if (lost == 0 || (!scales && !flushed_scalar && lost < kNoise * operand_peak)) return nullptr;
    constexpr double kSurelyFits = 1e-3;
    if (all_zero(stats) && lost > std::max(kSurelyFits, format.min_normal))
      return collapsed(step, output, wide);
    reason = fmt::format("true maximum {} is below the smallest {} value, {}", number(lost),
                         format.name, number(format.min_subnormal));
  } else if (!flushed_scalar && !(scales && dense_operands && all_zero(stats))) {
    return nullptr;
  }
  if (flushed_scalar && !op.is(kProduct)) {
    lost = *flushed_scalar;
    reason = fmt::format("the scalar {} is zero in {}", number(lost), format.name);
  }
  TaintPtr taint =
      start(originate(step, Kind::underflow, std::move(reason)), output, Taint::Form::zeroed);
  taint->lost = lost;
  taint->carried = held_by_plan(step, output);
  taint->matters =
      all_zero(stats) && lost < format.min_subnormal && (!flushed_scalar || op.is(kProduct));
  keep_shadow(*taint, narrow, wide);
  return taint;
}

/// A few flushed elements are no suspects, and are not replayed. But the records often show who
/// flushed them, and that op is to blame if they later meet a pole.
std::shared_ptr<Origin> Judge::flush_origin(Step& step, Value& output) {
  const Op& op = *step.op;
  const Stats& stats = output.ticket.stats.value();
  const double zeros = share(stats.zeros, stats);
  for (const Value& input : step.inputs) {
    const std::shared_ptr<Origin>& flush = input.storage->flush;
    const Stats* operand = flush ? known(input) : nullptr;
    if (operand == nullptr || op.is(kMixes) || zeros > share(operand->zeros, *operand)) continue;
    constexpr size_t kLongest = 16;
    if (flush->trail.size() < kLongest && !flush->convicted)
      flush->trail.push_back(record_of(step));
    return flush;
  }
  const bool can_flush =
      op.is(kProduct | kPositive | kGrows | kMixes) || (op.is(kCasts) && narrows(step, output));
  if (!can_flush || step.inputs.empty() || has_scalar(step, [](double x) { return x == 0; }))
    return nullptr;
  if (op.is(kMixes) && (output.shape.empty() || stats.zeros < output.shape.back())) return nullptr;
  double explained = 0;
  for (Value& input : step.inputs) {
    const Stats* operand = op.is(kMixes) || !input.tensor.defined() || !input.tensor.is_cpu()
                               ? known(input)
                               : measure(step, input);
    if (operand == nullptr || non_finite(*operand) > 0) return nullptr;
    if (op.is(kPositive) && operand->min <= kMasked) return nullptr;
    // One zero explains a whole row of a running product.
    if (op.is(kGrows) && !op.is(kPointwise) && operand->zeros > 0) return nullptr;
    explained += op.is(kPositive) ? 0 : share(operand->zeros, *operand);
    if (op.is(kMixes)) break;
  }
  if (zeros <= explained * (1 + 1e-9)) return nullptr;
  return originate(step, Kind::underflow,
                   fmt::format("results below the smallest {} value, {}, became zero{}",
                               dtype_name(output.dtype), number(limits(output.dtype).min_subnormal),
                               kFromRecords),
                   /*brief=*/true);
}

}  // namespace halfwatch::detail
