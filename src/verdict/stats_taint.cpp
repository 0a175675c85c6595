#include "verdict/stats_taint.h"

namespace halfwatch::detail {

decltype(Outcome::is) rule_on(const StatsTaint& taint, const Consumption& use, const Step* step) {
  using Form = StatsTaint::Form;
  const Handling handling = use.handling;
  const Stats output = use.output != nullptr ? *use.output : Stats();
  const auto fault = [&](Effect effect, Evidence evidence = Evidence::statistics) {
    return Fault{ending(effect, evidence, step, output)};
  };
  const Unknown unknown{taint.why.at != nullptr || step == nullptr ? taint.why.at : step->op,
                        taint.why.obstacle};
  const bool nan = use.operand.nan > 0;
  // A pole's values are those of fp64, so whatever an op makes of them is too.
  const std::optional<Proof> exact = taint.form == Form::mask   ? Proof::by_mask(taint.scale)
                                     : taint.form == Form::pole ? Proof::by_replay(Harm::none)
                                                                : std::nullopt;
  if (taint.form == Form::mask && !exact) return fault(Effect::mask_faded, Evidence::mask);

  if (use.makes_booleans) {
    const bool from_outside = use.kind == Kind::bad_input || use.kind == Kind::uninitialized;
    if (exact) return cleared(*exact, Effect::only_compared, step);
    if (!from_outside) return unknown;
    if (handling.any(Handling::tests | Handling::cleans_nan))
      return cleared(Proof::assumed(Assumption::missing_value), Effect::only_compared, step);
    if (nan) return fault(Effect::decided_by_nan);
    return unknown;
  }
  if (use.output == nullptr && nan && !handling.any(Handling::cleans_nan))
    return fault(Effect::made_integer);
  if (use.output != nullptr && handling.any(Handling::copies | Handling::skips) &&
      !(nan && handling.any(Handling::cleans_nan))) {
    const auto came = [](int64_t held, int64_t given) { return held > 0 ? given : 0; };
    const int64_t through = !handling.any(Handling::copies)
                                ? non_finite(output)
                                : came(use.operand.nan, output.nan) +
                                      came(use.operand.pos_inf, output.pos_inf) +
                                      came(use.operand.neg_inf, output.neg_inf);
    // What overflowed may have been back in range by now, and then may have been the one picked.
    if (through == 0 && handling.any(Handling::ranks) && !exact && use.kind == Kind::overflow)
      return unknown;
    if (const auto gone = Proof::by_absence(through))
      return cleared(*gone, Effect::discarded, step);
  }
  if (nan && handling.any(Handling::cleans_nan) && output.nan == 0) {
    if (use.kind != Kind::nan && !use.from_data) return fault(Effect::nan_replaced);
    return cleared(Proof::assumed(Assumption::missing_value), Effect::missing_value, step);
  }
  if (non_finite(output) > 0) return Carry{};

  if (taint.form == Form::pole) return cleared(*exact, Effect::reaches_limit, step);
  if (taint.form == Form::mask) {
    if (use.output == nullptr || handling.any(Handling::absorbs | Handling::clamps))
      return cleared(*exact, Effect::no_weight, step);
    return fault(Effect::mask_faded, Evidence::mask);
  }
  if (nan) return fault(Effect::nan_replaced);
  if ((handling.any(Handling::pole) && all_zero(output)) ||
      (handling.any(Handling::clamps) && output.max >= kAtLimit * use.limit))
    return fault(Effect::wrong_output);
  return unknown;
}

std::pair<int, int64_t> blame_priority(const Provenance& provenance, const Stats& stats) {
  const int harm = provenance->excluded     ? 0
                   : non_finite(stats) == 0 ? (provenance->minor ? 1 : 2)
                   : only_neg_inf(stats)    ? 3
                   : stats.nan == 0         ? 4
                                            : 5;
  return {harm, -provenance->record.index};
}

}  // namespace halfwatch::detail
