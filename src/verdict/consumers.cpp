// Ops that read a suspect value: they pass it on, discard it, or absorb it rightly or wrongly.

#include <fmt/format.h>

#include <algorithm>

#include "report/words.h"
#include "scan/summary.h"
#include "scan/tensor.h"
#include "verdict/judge.h"

namespace halfwatch::detail {
namespace {

using Form = Taint::Form;

constexpr size_t kLongestTrail = 48;
constexpr std::string_view kFromPlan = "gets the fp32 value from the plan";
/// A clamp to within this share of the format's limit is a guard against Inf, not a model's bound.
constexpr double kGuardBound = 1.0 / 64;

/// More than one fp16 factor can make of a flushed value: the model means to scale it up again.
constexpr double kScaledBack = 1e-2;

/// Which of several suspect operands is to blame: the worst, and then the earliest.
auto gravity(const Taint& taint, const Stats& stats) {
  const int harm = !taint.origin                 ? 0
                   : taint.form != Form::special ? 1
                   : only_neg_inf(stats)         ? 2
                   : stats.nan == 0              ? 3
                                                 : 4;
  return std::pair(harm, taint.origin ? -taint.origin->finding.index : 0);
}

bool overlap(const Stats& a, const Stats& b) {
  return (a.nan > 0 && b.nan > 0) || (a.pos_inf > 0 && b.pos_inf > 0) ||
         (a.neg_inf > 0 && b.neg_inf > 0);
}

void acquit(const Step& step, Taint& taint, std::string_view how) {
  // What an op leaves unpicked may still be somebody's result.
  (step.op->is(kPicks) ? taint.passed_over : taint.consumed) = true;
  if (!taint.origin || taint.origin->convicted) return;
  taint.origin->finding.consequence =
      fmt::format("harmless: {} (op {}) {}", step.op->short_name(), step.index, how);
}

/// Whether a NaN stands for no number at all, so that leaving it out loses nothing.
bool is_missing_value(const Step& step, const Taint& taint) {
  const auto went_through = [&](bool (*test)(const Op&)) {
    return std::ranges::any_of(taint.trail, [&](const Record& one) { return test(*one.op); });
  };
  switch (taint.origin->finding.kind) {
    case Kind::nan:
      return true;
    case Kind::bad_input:  // a gap in the data, if nothing has computed with it yet
      return (taint.origin->finding.index == step.index || taint.origin->copied) &&
             !went_through([](const Op& op) { return !op.is(kCopies); });
    case Kind::underflow:  // p * log(p) of a flushed p; a quotient could have been anything
      return !went_through(
          [](const Op& op) { return op.is(kPole) && op.is(kProduct | kGrows | kHides); });
    default:
      return false;
  }
}

}  // namespace

Judge::TaintPtr Judge::continued(const Step& step, const Carrier& carrier, Form form,
                                 const Stats& stats) {
  Taint& from = *carrier.taint;
  from.consumed = true;
  auto next = std::make_shared<Taint>(Taint{.origin = from.origin,
                                            .form = form,
                                            .stats = stats,
                                            .lost = from.lost,
                                            .carried = from.carried && step.widened});
  if (!from.origin || from.origin->convicted) return next;
  next->trail = from.trail;
  if (next->trail.size() == kLongestTrail) next->trail.pop_back();
  if (from.origin->finding.index != step.index) next->trail.push_back(record_of(step));
  return next;
}

/// The output holds Inf or NaN.
Judge::TaintPtr Judge::pass_on(Step& step, Value& output, Carriers& carriers) {
  const Op& op = *step.op;
  const Stats& stats = output.ticket.stats.value();
  Carrier* worst = nullptr;
  double infinite_share = 0;
  bool masks_only = true;
  for (Carrier& carrier : carriers) {
    Taint& taint = *carrier.taint;
    const bool special = taint.form == Form::special;
    if (special && op.is(kSelects) && !overlap(carrier.stats, stats)) {
      acquit(step, taint, "discards it");
      continue;
    }
    if (!special && !op.is(kPole)) {  // a finite value explains only a pole
      taint.consumed = true;
      continue;
    }
    infinite_share += share(infinite(carrier.stats), carrier.stats);
    masks_only &= only_neg_inf(carrier.stats);
    if (worst == nullptr || gravity(taint, carrier.stats) > gravity(*worst->taint, worst->stats))
      worst = &carrier;
  }
  const bool unwritten = op.is(kCopies) && std::ranges::any_of(step.inputs, [](const Value& input) {
                           return input.storage->unwritten;
                         });
  if (unwritten && (worst == nullptr || !worst->taint->origin)) return nullptr;
  if (worst == nullptr) return born(step, output, /*infinite_operands=*/false);

  const std::shared_ptr<Origin> origin = worst->taint->origin;
  const bool grew = share(infinite(stats), stats) > infinite_share * (1 + 1e-9);
  const bool masked_row = op.is(kSoftmax) && masks_only && stats.nan > 0;
  const bool own_fault = !origin ? grew || stats.nan > 0 || op.is(kMixes)
                                 : (masked_row && origin->finding.kind != Kind::overflow) ||
                                       (op.is(kAdds) && masks_only && grew);
  for (Carrier& carrier : carriers) {
    if (op.is(kSelects) && !overlap(carrier.stats, stats)) continue;
    carrier.taint->consumed = true;
    const std::shared_ptr<Origin>& other = carrier.taint->origin;
    if (other && other != origin && carrier.stats.nan > 0) other->merged = true;
  }
  if (own_fault) return born(step, output, /*infinite_operands=*/true);

  TaintPtr next = continued(step, *worst, Form::special, stats);
  if (!origin || origin->convicted) return next;
  next->carried = next->carried && held_by_plan(step, output);
  if (stats.nan > 0) {
    // Nothing sound is left to select, so there is no need to wait for the end of the run.
    if (stats.nan == stats.numel && op.is(kMixes))
      convict(origin, next->trail, "the output is all NaN");
    return next;
  }
  const bool traceable =
      worst->taint->shadow && !(op.is(kAdds | kCopies) && masks_only && !op.is(kCasts));
  if (traceable) {
    keep_shadow(*next, intact(step, output), counterpart(replay(step, carriers), output));
  }
  return next;
}

/// The outputs are finite. Returns the first output's taint, if the trail goes on.
Judge::TaintPtr Judge::absorb(Step& step, Carriers& carriers) {
  TaintPtr next;
  Carriers open;
  for (Carrier& carrier : carriers) {
    if (!settled_by_table(step, carrier, next)) open.push_back(carrier);
  }
  if (open.empty()) return next;
  std::ranges::sort(open, std::greater(),
                    [](const Carrier& one) { return gravity(*one.taint, one.stats); });
  for (const Carrier& carrier : open) carrier.taint->consumed = true;
  return absorb_by_replay(step, step.outputs[0], open);
}

bool Judge::settled_by_table(Step& step, Carrier& carrier, TaintPtr& next) {
  const Op& op = *step.op;
  Taint& taint = *carrier.taint;
  const bool special = taint.form == Form::special;
  const bool nan = special && carrier.stats.nan > 0;
  const bool masks =
      special ? only_neg_inf(carrier.stats) : taint.form == Form::saturated && !taint.shadow;
  const auto acquitted = [&](std::string_view how) { return acquit(step, taint, how), true; };
  const auto convicted = [&](std::string_view effect) {
    return next = convict_here(step, carrier, effect), true;
  };

  if (!taint.origin) return true;
  if (step.outputs.empty() || !step.outputs[0].ticket.stats) {
    // A test such as isnan, or item(), consumes nothing: the tensor may still be a result.
    if (!step.makes_integers || !special) return true;
    if (taint.carried && step.widened) return acquitted(kFromPlan);
    const bool loses = op.is(kSeeksLeast) ? carrier.stats.neg_inf == 0 && taint.origin->copied
                                          : masks && !op.is(kCasts);
    if (!nan && (taint.origin->exact || loses)) return acquitted("needs only its sign");
    const bool from_outside = carrier.value->storage->taint != carrier.taint;
    return !(op.is(kCasts) || (nan && from_outside)) || convicted("it was turned into an integer");
  }
  const Value& output = step.outputs[0];
  const Stats& stats = output.ticket.stats.value();
  if (taint.origin->convicted) {
    if (stats.zeros == 0 || !op.is(kProduct | kCopies | kMixes)) return true;
    Origin& origin = *taint.origin;
    // The zeros of a norm's scale show best in what it scales.
    if (!origin.trail.empty() &&
        origin.trail.back().index == carrier.value->storage->writer_index &&
        origin.trail.back().op->is(kHides)) {
      origin.trail.push_back(record_of(step));
      origin.finding.consequence = chain(origin.trail, fmt::format("output {}", damage(stats)));
    }
    next = continued(step, carrier, Form::zeroed, stats);
    return true;
  }
  if (!nan && special && taint.origin->exact) return acquitted("reaches the right limit");
  // A score that overflowed, and was then scaled down, is no mask. Its true values tell.
  if (masks && op.is(kSoftmax) && (!taint.shadow || taint.origin->copied))
    return acquitted("gives it no weight");
  if (special && op.is(kReplaces) && taint.origin->detected)
    return convicted("it was tested for, and replaced by a number");
  if (special && op.is(kSelects)) return acquitted("discards it");
  if (nan && op.is(kCleansNan)) {
    return is_missing_value(step, taint) ? acquitted("treats it as missing")
                                         : convicted("its NaN was replaced by a number");
  }
  const double guard_bound = limits(carrier.value->dtype).max * kGuardBound;
  if (special && op.is(kGuards) && carrier.stats.pos_inf > 0 && stats.max >= guard_bound) {
    return convicted(
        fmt::format("Inf was clamped to {}, so the output is finite but wrong", number(stats.max)));
  }
  // A clamped -Inf is still a good mask, so the next consumer decides.
  if (masks && op.is(special ? kGuards : kAdds | kCopies) && stats.min <= -guard_bound) {
    next = continued(step, carrier, Form::saturated, stats);
    return true;
  }
  if (masks && !special) {
    return op.is(kSelects | kLimits) ? acquitted("discards it")
                                     : convicted("a clamped value was used as a number");
  }
  if (taint.carried && step.widened && taint.form != Form::zeroed) return acquitted(kFromPlan);
  return special && op.is(kHides) && stats.zeros > 0 &&
         convicted(fmt::format("output {}", damage(stats)));
}

Judge::TaintPtr Judge::absorb_by_replay(Step& step, Value& output, Carriers& open) {
  Carrier& carrier = open[0];
  const Stats& stats = output.ticket.stats.value();
  const at::Tensor narrow = intact(step, output);
  if (!narrow.defined()) return absorb_by_records(step, output, carrier);
  const bool planned = step.planned.defined() && std::ranges::all_of(open, [](const Carrier& one) {
                         return one.taint->carried;
                       });
  const at::Tensor wide = counterpart(planned ? Wide{step.planned} : replay(step, open), output);
  if (!wide.defined()) return absorb_by_records(step, output, carrier);

  const Deviation off = deviation(narrow, wide);
  const Form form = carrier.taint->form;
  // Zeros that stay zeros may yet be added to something larger.
  const bool flushed =
      form == Form::zeroed && carrier.taint->origin->finding.kind == Kind::underflow;
  // Nobody knows what a bad input should have been, so no loss from it counts as small.
  const bool unknown = carrier.taint->origin->finding.kind == Kind::bad_input &&
                       form == Form::special && !step.op->is(kLimits);
  const bool lost = form == Form::special && (unknown ? off.zeroed : off.lost);
  const bool scaled_back = off.wrong && off.largest_zeroed > kScaledBack;
  if (flushed ? off.wrong_non_zero || scaled_back : off.wrong || lost) {
    return convict_here(
        step, carrier,
        fmt::format("output {}", off.zeroed ? damage(stats) : "is finite but wrong"));
  }
  for (const Carrier& one : open) acquit(step, *one.taint, "gives the right result all the same");
  if (!off.zeroed) return nullptr;
  TaintPtr next = continued(step, carrier, Form::zeroed, stats);
  next->matters = flushed && (off.wrong || (carrier.taint->matters && all_zero(stats)));
  next->lost = off.largest_zeroed;
  keep_shadow(*next, narrow, wide);
  return next;
}

/// How large a product would be, if an operand that is all zero had its true values.
double Judge::true_product(const Step& step, const Value& zeroed, double lost) {
  if (!step.op->is(kProduct) || step.op->is(kPole)) return lost;
  double factor = 0;
  for (const Value& input : step.inputs) {
    const Stats* stats = &input != &zeroed ? known(input) : nullptr;
    if (stats != nullptr) factor = std::max(factor, peak(*stats));
  }
  for (const double scalar : scalars_of(*step.op, step.args))
    factor = std::max(factor, std::abs(scalar));
  return factor > 0 ? lost * factor : lost;
}

Judge::TaintPtr Judge::absorb_by_records(Step& step, Value& output, Carrier& carrier) {
  const Op& op = *step.op;
  const Stats& stats = output.ticket.stats.value();
  Taint& taint = *carrier.taint;
  const bool zeros_go_on = (stats.zeros > 0 && op.is(kProduct | kCopies | kMixes | kReduces)) ||
                           (op.is(kGuards) && all_zero(stats) && all_zero(carrier.stats));
  const bool overflow = taint.origin->finding.kind != Kind::underflow;
  const bool wiped = zeros_go_on && all_zero(stats);
  const double lost = wiped && all_zero(carrier.stats)
                          ? true_product(step, *carrier.value, taint.lost)
                          : taint.lost;
  const bool harmless = taint.form == Form::zeroed
                            ? !(wiped && (all_zero(carrier.stats) ? lost > kScaledBack : overflow))
                            : op.is(kLimits) && carrier.stats.nan == 0;
  if (!harmless) {
    return convict_here(step, carrier,
                        fmt::format("output {} (judged from the records, without a replay)",
                                    stats.zeros > 0 ? damage(stats) : "is finite but wrong"));
  }
  acquit(step, taint,
         taint.form == Form::zeroed ? "does not depend on it" : "reaches the right limit");
  if (!zeros_go_on) return nullptr;
  TaintPtr next = continued(step, carrier, Form::zeroed, stats);
  next->matters = taint.matters && all_zero(stats);
  next->lost = taint.form == Form::zeroed ? lost : 1 / limits(output.dtype).max;  // 1 / Inf
  return next;
}

/// Returns the taint that marks the output's zeros as a known consequence.
Judge::TaintPtr Judge::convict_here(Step& step, const Carrier& carrier, std::string_view effect) {
  const Stats stats =
      step.outputs.empty() ? Stats() : step.outputs[0].ticket.stats.value_or(Stats());
  TaintPtr next = continued(step, carrier, Form::zeroed, stats);
  convict(next->origin, std::exchange(next->trail, {}), effect);
  return stats.zeros > 0 ? next : nullptr;
}

}  // namespace halfwatch::detail
