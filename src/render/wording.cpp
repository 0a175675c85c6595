#include "render/wording.h"

#include <fmt/format.h>

#include <array>
#include <cmath>

#include "render/words.h"

namespace halfwatch::detail {
namespace {

constexpr auto kEvidenceNames =
    std::to_array<std::string_view>({"replay", "bound", "mask", "statistics", "exception"});
constexpr std::string_view kFromRecords = " (judged from the records, without a replay)";

std::string percent(double share) { return fmt::format("{}%", number(100 * share)); }

std::string overflow_reason(const Diagnosis& d, const std::string& limit) {
  if (std::isnan(d.value)) return fmt::format("the result is past {}{}", limit, kFromRecords);
  if (std::isinf(d.value)) return fmt::format("the result is past {}, and fp64's too", limit);
  if (d.value <= d.format->max)
    return fmt::format("the true maximum {} fits, but a value inside the op did not",
                       number(d.value));
  return fmt::format("true maximum {} is {:.3g}x {}", number(d.value), d.value / d.format->max,
                     limit);
}

std::string reason_for(const Finding& finding, const Diagnosis& d) {
  const Limits& format = *d.format;
  const std::string limit = fmt::format("the {} limit of {}", format.name, number(format.max));
  const std::string smallest =
      fmt::format("the smallest {} value, {}", format.name, number(format.min_subnormal));
  const TensorSummary operand =
      d.operand < finding.operands.size() ? finding.operands[d.operand] : TensorSummary();
  const std::string what = operand.name.empty() ? "it" : fmt::format("operand '{}'", operand.name);
  const std::string narrowing = d.narrowed_by.empty()
                                    ? ""
                                    : fmt::format("; {} (op {}) made the tensor {}", d.narrowed_by,
                                                  d.narrowed_at, format.name);
  switch (d.cause) {
    case Cause::overflow:
      return overflow_reason(d, limit) +
             (d.clipped_by.empty() ? "" : fmt::format("; {} cut it off there", d.clipped_by));
    case Cause::mask_overflow:
      return fmt::format("a mask went past {}", limit);
    case Cause::impossible_draw:
      return fmt::format(
          "an element of weight zero was drawn: a random number inside the op was below {}",
          smallest);
    case Cause::flush:
      if (d.subnormal && d.value < format.min_normal)
        return fmt::format("results up to {} are subnormal in {}, and are rounded to steps of {}",
                           number(d.value), format.name, number(format.min_subnormal));
      if (std::isnan(d.value) && d.subnormal)
        return fmt::format("results are subnormal in {}, and are rounded to steps of {}{}",
                           format.name, number(format.min_subnormal), kFromRecords);
      if (std::isnan(d.value))
        return fmt::format("results below {}, became zero{}", smallest, kFromRecords);
      if (d.value > format.min_normal || (d.value > format.min_subnormal && format.max < 1e30))
        return fmt::format("results up to {} were lost: a value inside the op was below {}",
                           number(d.value), smallest);
      return fmt::format("results up to {} became zero, being below {}", number(d.value),
                         d.value > format.min_subnormal
                             ? fmt::format("the smallest normal {} value", format.name)
                             : smallest);
    case Cause::flushed_scalar:
      return fmt::format("the scalar {} is zero in {}", number(d.value), format.name);
    case Cause::collapse:
      if (std::isnan(d.value)) return "a sum of squares inside the op may have overflowed";
      return fmt::format("the true result, up to {}, fits in {}: a value inside the op did not",
                         number(d.value), format.name);
    case Cause::nan_literal:
      return "NaN was passed in as a number";
    case Cause::domain:
      return "the op has no value for some of its operands, in any precision";
    case Cause::pole:
      return "an operand is at a pole of the op, so the result is infinite in any precision";
    case Cause::masked_row:
      return "a whole row is masked with -Inf";
    case Cause::infinite_operand:
      return "an infinite operand met a zero, or another infinity";
    case Cause::literal_inf_summed:
      return "an operand was filled with a literal Inf";
    case Cause::bad_operand:
      return fmt::format("{} already held {}, from {}", what,
                         specials(operand.stats.value_or(Stats())), operand.from);
    case Cause::unwritten_operand:
      return fmt::format("{} holds memory from empty() that no op has written", what);
    case Cause::near_limit:
      return fmt::format("{} leaves {:.2f} bits below {}", number(d.value),
                         std::log2(format.max / d.value), limit);
    case Cause::scalar_too_large:
      return fmt::format("the scalar {:.8g} is past the {} limit of {:.8g}{}", d.value, format.name,
                         format.max, narrowing);
    case Cause::mixed_dtypes:
      return fmt::format("{} is {}, from {}, but '{}' is {}{}", what, operand.dtype, operand.from,
                         d.other_operand, format.name, narrowing);
    case Cause::no_kernel:
      return fmt::format("the op has no {} kernel for the {}{}", format.name,
                         d.on_gpu ? "GPU" : "CPU", narrowing);
    case Cause::rounding:
      return fmt::format(
          "rounding to {} moves values by up to {}, and later ops depend on what is lost",
          format.name, number(d.value));
    case Cause::narrow_sum:
      return fmt::format("adding up in {} moves values by up to {}, far more than one rounding",
                         format.name, number(d.value));
    case Cause::operand_too_large:
    case Cause::operand_too_small:
      return fmt::format("{}, from {}, reaches {} and would not survive the cast to {}", what,
                         operand.from, number(d.value), format.name);
    case Cause::kept_wide:
      return fmt::format("{} is past the {} limit", number(d.value), format.name);
    case Cause::lost_squares:
      return fmt::format("the squares of {} of the gradients are zero in {}", percent(d.value),
                         format.name);
    case Cause::lost_updates:
      return fmt::format("{:.0f}% of the updates were lost, being too small to move a {} weight",
                         100 * d.value, format.name);
  }
  return {};
}

/// "mean -> rsqrt (op 415): " and the effect.
std::string chain(const std::vector<OpRecord>& trail, std::string_view effect) {
  constexpr size_t kShown = 6;
  if (trail.empty()) return std::string(effect);
  std::string text;
  size_t links = 0;
  for (size_t i = 0; i + 1 < trail.size(); ++i) {
    // An ONNX node may run several ops.
    if (trail[i].op.starts_with(kOnnx) && trail[i].scope == trail[i + 1].scope) continue;
    if (++links < kShown) text += fmt::format("{} -> ", without_namespace(trail[i].op));
    if (links == kShown) text += "... -> ";
  }
  return fmt::format("{}{} (op {}): {}", text, without_namespace(trail.back().op),
                     trail.back().index, effect);
}

std::string distance_from_wide(const Ending& outcome) {
  return std::isinf(outcome.error)
             ? "the output is Inf or NaN where the fp64 run's is finite"
             : fmt::format("the output is {} off the fp64 run's", percent(outcome.error));
}

std::string consequence_of(const Finding& finding, const Diagnosis& d) {
  const Ending& outcome = d.ending;
  const auto at_end = [&](std::string_view effect) { return chain(finding.trail, effect); };
  const auto harmless = [&](std::string_view how) {
    if (outcome.op.empty()) return std::string("harmless: it is not in the result");
    const std::string place = outcome.index == 0 ? "" : fmt::format(" (op {})", outcome.index);
    return fmt::format("harmless: {}{} {}", outcome.op, place, how);
  };
  switch (outcome.effect) {
    case Effect::none:
      return {};
    case Effect::in_result:
      return at_end(outcome.stats.numel == 0 ? "the result is wrong"
                                             : "the result " + damage(outcome.stats));
    case Effect::in_output:
      return "the output " + damage(outcome.stats);
    case Effect::wrong_output:
      return at_end("output " + damage(outcome.stats));
    case Effect::all_nan:
      return at_end("the output is all NaN");
    case Effect::nan_replaced:
      return at_end("its NaN was replaced by a number");
    case Effect::made_integer:
      return at_end("it was turned into an integer");
    case Effect::decided_by_nan:
      return at_end("its NaN decided a comparison");
    case Effect::masked_result:
      return "harmless: the result holds -Inf where it is masked";
    case Effect::mask_faded:
      return at_end("its -Inf no longer acts as a mask, but as a number");
    case Effect::in_weights:
      return at_end("it reached the weights");
    case Effect::weights_unmoved:
      return "those weights are as they were before the step";
    case Effect::threw:
      return "the op threw: " + outcome.message;
    case Effect::lost_in_cast:
      return d.cause == Cause::operand_too_large ? "it would hold Inf" : "it would be all zero";
    case Effect::far_from_wide:
      return at_end(distance_from_wide(outcome) +
                    (outcome.result_error > 0 && std::isfinite(outcome.result_error)
                         ? fmt::format("; the result is {} off", percent(outcome.result_error))
                         : ""));
    case Effect::wide_run_does_not_throw:
      return at_end(fmt::format("the op threw, and does not in the fp64 run: {}", outcome.message));
    case Effect::not_in_result:
      return at_end(distance_from_wide(outcome) + ", but not the result");
    case Effect::agrees:
      return harmless("gives the right result all the same");
    case Effect::drowned:
      return fmt::format(
          "harmless: the output of {} (op {}) is wrong, but later ops make that too small to "
          "matter",
          outcome.op, outcome.index);
    case Effect::discarded:
      return harmless("discards it");
    case Effect::overwritten:
      return harmless("overwrites it");
    case Effect::no_weight:
      return harmless("gives it no weight");
    case Effect::reaches_limit:
      return harmless("gives what it would in any precision");
    case Effect::missing_value:
      return harmless("treats it as missing");
    case Effect::only_compared:
      return harmless("only compares it");
    case Effect::step_skipped:
      return "the GradScaler found Inf or NaN in the gradients, and skips the step";
    case Effect::stays_wide:
      return fmt::format("harmless only while the model keeps it in fp32: it reaches {}",
                         number(d.value));
  }
  return {};
}

}  // namespace

std::string verdict_of(const Report& report) {
  const int64_t observed = report.counts().observed;
  if (const auto& first = report.first())
    return fmt::format("{} in {}", to_string(first->kind), first->op);
  if (report.ok()) return fmt::format("ok, {} op{} observed", observed, observed == 1 ? "" : "s");
  if (const int64_t bad = report.counts().unexplained; bad > 0)
    return fmt::format("{} bad result{} unexplained", bad, bad == 1 ? " is" : "s are");
  if (const int64_t bad = report.counts().not_reproduced; bad > 0)
    return fmt::format("{} bad result{} not reproduced", bad, bad == 1 ? " was" : "s were");
  return observed == 0 ? "no floating-point op was observed" : "part of the work was not observed";
}

void put_into_words(Finding& finding, const Diagnosis& diagnosis) {
  finding.reason = reason_for(finding, diagnosis);
  if (!diagnosis.fused.empty())
    finding.reason += fmt::format("; stored by a kernel that fuses {}", diagnosis.fused);
  if (const auto& optimizer = diagnosis.optimizer; is_of_optimizer(diagnosis) &&
                                                   finding.kind != Kind::overflow &&
                                                   loses_epsilon(*optimizer, *diagnosis.format)) {
    finding.reason +=
        fmt::format("; the eps of {}, {}, is zero in {}, and so is no guard for its division",
                    optimizer->name, number(optimizer->epsilon), diagnosis.format->name);
  }
  if (is_of_optimizer(diagnosis) && diagnosis.cause != Cause::lost_squares) {
    finding.reason = fmt::format("in {}, {}", finding.op, finding.reason);
    finding.op = step_of(*diagnosis.optimizer);
    finding.scope = finding.module = "";
  }
  finding.consequence = consequence_of(finding, diagnosis);
  finding.remedy = fix_for(finding, diagnosis);
  finding.evidence = kEvidenceNames.at(static_cast<size_t>(diagnosis.ending.evidence));
}

std::string below_least_headroom(double bits) {
  return fmt::format("nothing has overflowed here, but min_headroom_bits is {}", number(bits));
}

std::string source_of_operand(std::string_view writer, int64_t index, bool received, bool unwritten,
                              std::string_view weight) {
  if (!writer.empty())
    return received ? fmt::format("another process, by {}", writer)
                    : fmt::format("{} (op {})", writer, index);
  return std::string(!weight.empty() ? weight : unwritten ? "aten::empty" : "outside the watch");
}

Unobserved bad_result(std::string_view label, uint32_t symptoms, Doubt doubt, int64_t count) {
  constexpr auto kDoubts = std::to_array<std::string_view>(
      {", and was not watched", ", and the watch could not see why",
       ", and threw when it ran again",
       ", but the same request was right the second time; unless it draws random numbers or keeps "
       "state, that points to a race, unwritten memory or the hardware, and not to range"});
  const std::string_view what = (symptoms & kHoldsNan) != 0        ? "held NaN"
                                : (symptoms & kHoldsPlusInf) != 0  ? "held +Inf"
                                : (symptoms & kHoldsMinusInf) != 0 ? "held -Inf"
                                : (symptoms & kAllZero) != 0       ? "was all zeros"
                                : (symptoms & kThrewOverIt) != 0
                                    ? "was an exception about NaN or Inf"
                                    : "was bad";
  return {label.empty() ? "result" : fmt::format("result of {}", label),
          fmt::format("it {}{}", what, kDoubts.at(static_cast<size_t>(doubt))), count};
}

std::string why_unsettled(const Finding& suspect, Obstacle obstacle, std::string_view at) {
  constexpr auto kObstacles = std::to_array<std::string_view>(
      {"cannot be run again", "cannot be run in fp64",
       "is too large to run again; raise replay_bytes",
       "has lost the operands to run it again; raising replay_bytes may help",
       "has a fault that the options hide, and this was lost in it",
       "was being run again when the program was interrupted"});
  return fmt::format("unsettled {}{}{}: {} {}", to_string(suspect.kind),
                     suspect.scope.empty() ? "" : " at ", suspect.scope, at,
                     kObstacles.at(static_cast<size_t>(obstacle)));
}

}  // namespace halfwatch::detail
