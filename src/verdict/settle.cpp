// Damage at one op: settled by a bound, by a replay, later, or as well as it can be without.

#include <algorithm>

#include "scan/tensor.h"
#include "verdict/judge.h"
#include "verdict/rows.h"

namespace halfwatch::detail {
namespace {

/// Up to this share of NaN, it costs little to work out the true values at once.
constexpr double kFewNan = 1.0 / 64;
/// Patches that do not fit are worked out again for each reader. Past this many such ops in a row,
/// that would take time out of all proportion, and only the largest error is kept.
constexpr int kMostReworked = 4;

/// Memory that the program has lent may be gone once the op has returned. A package's weights
/// last as long as their storages.
bool holds_its_memory(const Step& step) {
  return std::ranges::all_of(step.inputs, [](const Value& input) {
    return input.saved.defined() || input.storage->weight != nullptr || input.resizable;
  });
}

/// The most that one of the op's own zeros can have lost.
double own_error(const Signs& signs) {
  if (!signs.flushes) return 0;
  return signs.flushed_scalar ? std::abs(*signs.flushed_scalar) : flush_limit(*signs.format);
}

bool incomplete(const std::shared_ptr<Damage>& damage) {
  return damage && !damage->complete && damage->stand_in == 0;
}

/// Whether an operand's Inf or NaN has become so many NaN that their true values would be costly.
bool nan_spreads(const Damage& damage) {
  const Damage::Recipe& recipe = damage.recipe.value();
  return share(damage.stats.nan, damage.stats) > (recipe.step->op->is(kMixes) ? 0 : kFewNan) &&
         std::ranges::any_of(recipe.operands, [](const auto& operand) {
           return operand && non_finite(operand->stats) > 0 && std::isinf(operand->bound.error);
         });
}

/// Whether a wrong operand would be costly to follow through the op, which cannot drown it.
bool stays_wrong(const Damage& damage) {
  const Damage::Recipe& recipe = damage.recipe.value();
  const Op& op = *recipe.step->op;
  bool costly = false;
  for (const auto& operand : recipe.operands) {
    if (!operand || !operand->lead->reprieved()) continue;
    if (op.is(kAdds) && peak(operand->stats) <= kTolerance * recipe.signs.peak) return false;
    costly |= op.is(kMixes | kAttention) || !operand->complete;
  }
  return costly && !recipe.signs.need_replay();
}

/// Acquits the operands if they have done the output no harm.
void settle_operands(const Damage& damage, Docket& docket) {
  const Damage::Recipe& recipe = damage.recipe.value();
  const Step& step = *recipe.step;
  const bool harmed = damage.survey.inherited > 0 ? damage.survey.harm > Harm::none
                                                  : damage.bound.error == HUGE_VAL;
  for (const auto& operand : recipe.operands) {
    if (!operand) continue;
    const Lead& lead = operand->lead;
    if (!harmed) {
      const bool replayed = damage.complete && lead->basis == Evidence::replay;
      lead.acquit(step, step.op->is(kSelects) ? Effect::discarded : Effect::agrees,
                  replayed ? Evidence::replay : Evidence::bound);
    } else if (lead.origin() != damage.lead.origin()) {
      docket.merge(lead);
    }
  }
}

}  // namespace

std::shared_ptr<Damage> Judge::follow_damage(Step& step, Value& output, const Carriers& carriers,
                                             const Signs& signs, Found& found) {
  auto damage = std::make_shared<Damage>(means_, output.dtype, stats_of(output));
  Damage::Recipe& recipe = damage->recipe.emplace(&step, &output - step.outputs.data(), signs,
                                                  Damage::Operands(step.inputs.size()));
  for (const Carrier& carrier : carriers) {
    const auto& operand = carrier.damage;
    if (!operand) continue;
    recipe.operands[carrier.input - step.inputs.data()] = operand;
    recipe.signs.floor =
        std::max(recipe.signs.floor, error_floor(*operand->lead->diagnosis.format));
    if (!operand->complete) damage->depth = std::max(damage->depth, operand->depth + 1);
  }
  try {
    // Without shortcuts, a bound serves only where there are no true values to be had.
    const bool replays_all =
        !means_.shortcuts && replayable(step) && std::ranges::none_of(recipe.operands, incomplete);
    const bool can_wait = holds_its_memory(step) && !step.recorded;
    const bool can_wait_long = can_wait && damage->depth < kLongestWait / 2;
    const bool now_or_never = !can_wait_long && !step.recorded && replayable(step);
    if ((can_wait && !replays_all && nan_spreads(*damage)) ||
        (can_wait_long && stays_wrong(*damage))) {
      // Such values mostly live on to the result, and then their true values are never needed.
      damage->lead = damage->inherited_lead().through(step);
      damage->survey.harm = Harm::as_result;
    } else if (replays_all || signs.need_replay() || !settle_by_bound(step, output, *damage) ||
               (now_or_never && damage->bound.error > 0)) {
      settle_by_replay(step, output, *damage, found);
    }
  } catch (const NoReplay& failure) {
    // A bound that is too loose for some rows may be enough for the ops that follow.
    const bool bounded =
        recipe.carried && recipe.carried->error > 0 && !step.recorded &&
        recipe.carried->error <= std::max(kTolerance * signs.peak, recipe.signs.floor);
    if (bounded) {
      adopt_bound(step, output, *damage);
      damage->forget_recipe();
      return damage;
    }
    do_without_replay(step, output, carriers, signs,
                      {failure.why, failure.op != nullptr ? failure.op : step.op}, found);
    return std::move(found.damage);
  }
  settle_operands(*damage, docket);
  if (damage->bound.error == 0) return nullptr;
  if (non_finite(damage->stats) > 0) docket.capture(damage->lead, step);
  const bool reworked = damage->survey.any() && damage->depth >= kMostReworked;
  if (damage->complete || reworked || step.recorded || damage->lead->closed()) {
    damage->forget_recipe();
  } else {
    postpone(damage);
  }
  return damage;
}

/// Returns whether a bound shows that no element is wrong. The damage then has that bound.
bool Judge::settle_by_bound(Step& step, const Value& output, Damage& damage) {
  Damage::Recipe& recipe = *damage.recipe;
  const Signs& signs = recipe.signs;
  const Stats& stats = damage.stats;
  c10::SmallVector<Bound, 3> bounds;
  for (const auto& operand : recipe.operands) bounds.push_back(operand ? operand->bound : Bound());
  const auto off = [](const Bound& bound) { return bound.error > 0; };
  if (std::ranges::any_of(bounds, [](const Bound& bound) { return std::isinf(bound.error); }))
    return false;
  recipe.carried =
      std::ranges::any_of(bounds, off) ? carry(Operands(step, scanner_), output, bounds) : Bound();
  if (!recipe.carried) return false;

  Bound& carried = *recipe.carried;
  const auto rows_reach = [&](double least) { return output_rows_reach(step, output, least); };
  const double small = carried.small();
  carried.zeros_only =
      carried.zeros_only || !(stats.min_abs <= small) || (signs.mixes && rows_reach(small));
  if (carried.zeros_only && stats.zeros == 0) carried.error = 0;
  if (carried.error > 0 && step.op->is(kAdds | kReplaces) && !signs.flushes && replayable(step) &&
      intact(step, output).defined()) {
    // Most flushed values end here, added to something larger, and a look at the places shows that.
    Replayer replayer = damage.replayer();
    if (damage.suspect_parts(replayer).empty()) carried.error = 0;
  }
  const double error = carried.error + own_error(signs);
  const bool may_be_wrong =
      error > 0 && (error > std::max(signs.floor, error_floor(*signs.format)) ||
                    error > kTolerance * signs.peak);
  if (may_be_wrong && !rows_reach(error / kTolerance)) return false;
  adopt_bound(step, output, damage);
  return true;
}

void Judge::adopt_bound(Step& step, const Value& output, Damage& damage) {
  Damage::Recipe& recipe = *damage.recipe;
  const Signs& signs = recipe.signs;
  const Bound& carried = recipe.carried.value();
  damage.bound = {carried.error + own_error(signs), carried.zeros_only || carried.error == 0};
  if (signs.flushes) recipe.own = open_flush(step, output, signs, /*routine=*/true);
  damage.lead = carried.error > 0 ? damage.inherited_lead().through(step) : recipe.own;
  if (signs.flushed_scalar) recipe.own.acquit(step, Effect::agrees, Evidence::bound);
}

Lead Judge::open_flush(Step& step, const Value& output, const Signs& signs, bool routine) {
  if (signs.flushed_scalar)
    return docket.open(step, &output,
                       {.cause = Cause::flushed_scalar, .value = *signs.flushed_scalar});
  return routine ? docket.open(step, &output, {.cause = Cause::flush}, true)
                 : open(step, &output, {.cause = Cause::flush});
}

void Judge::settle_by_replay(Step& step, Value& output, Damage& damage, Found& found) {
  damage.survey_all();
  Damage::Recipe& recipe = *damage.recipe;
  const Survey& survey = damage.survey;
  const Stats& stats = damage.stats;
  if (survey.blames_op() && !recipe.own) {
    const Limits& format = *recipe.signs.format;
    const Scalars scalars = step.scalars();
    // An epsilon that vanishes inside the op leaves a division by zero, not a large result.
    const auto* epsilon = std::ranges::find_if(
        scalars, [&](double x) { return x != 0 && std::abs(x) <= format.min_subnormal / 2; });
    if (survey.overflowed && epsilon != scalars.end() && survey.own_largest <= format.max &&
        c10::elementSize(output.dtype) > 1) {
      damage.lead = open(step, &output, {.cause = Cause::flushed_scalar, .value = *epsilon});
    } else if (survey.overflowed || survey.collapsed) {
      damage.lead = open(step, &output,
                         {.cause = survey.overflowed ? Cause::overflow : Cause::collapse,
                          .value = survey.own_largest});
    } else {
      damage.lead = open_flush(step, output, recipe.signs, /*routine=*/!all_zero(stats));
      if (!recipe.signs.flushed_scalar) damage.lead->diagnosis.value = survey.own_largest;
    }
    damage.lead->basis = Evidence::replay;
    damage.lead.place_at(damage.own_place(), step);
  }
  const Stats& singular = survey.singular;
  const bool masks =
      output.mask && singular.nan == 0 && (singular.pos_inf == 0 || !step.op->is(kPole));
  if (recipe.signs.non_finite && non_finite(singular) > 0 && !masks && !found.marked)
    mark_singular(step, output, /*replayed=*/true, found, damage.singular_place());
  if (survey.harm != Harm::now || step.recorded) return;
  if (survey.collapsed && survey.blames_op())
    return docket.convict(damage.lead, fault(Effect::in_output, Evidence::replay, nullptr, stats));
  // Flushed values that stay zero may yet be added to something larger, and beside Inf or NaN it is
  // too early to say which elements the program will use.
  const bool flushed = damage.lead->kind() == Kind::underflow && survey.only_zeros_harmed;
  if (flushed || survey.blames_op() || (std::isinf(survey.bound.error) && non_finite(stats) > 0))
    return;
  docket.capture(damage.lead, step);
  Docket::extend(damage.lead, step, stats);
  Docket::accuse(damage.lead, fault(Effect::wrong_output, damage.lead->basis, &step, stats));
  // A wrong value may yet be scaled down and added to something larger, as in a residual branch.
  // To wait for that is costly, and of no use to a program that wants to stop or has failed anyway.
  const bool reacts = options_.callback || options_.on_finding == OnFinding::raise;
  if (reacts || docket.any_convicted() ||
      step.index > damage.lead->diagnosis.outcome.index + kLongestReprieve)
    docket.convict(damage.lead, {});
}

/// Statistics can still convict, and show that an op has discarded a value.
void Judge::do_without_replay(Step& step, Value& output, const Carriers& carriers,
                              const Signs& signs, const NoReplay& failure, Found& found) {
  const Op& op = *step.op;
  const Stats stats = stats_of(output);
  // A pole or a choice can make anything of one small element.
  const Scalars scalars = step.scalars();
  const bool pole = op.is(kPole) && !(op.is(kGrows) && scalars.size() == 1 && scalars[0] >= 1);
  const bool smooth = !replayable(step) || (output.floating() && !pole);
  for (const Carrier& carrier : carriers) {
    Damage* damage = carrier.damage.get();
    if (damage == nullptr) continue;
    if (damage->lead->state == Origin::State::accused) docket.convict(damage->lead, {});
    const bool non_finite_operand =
        non_finite(carrier.stats) > 0 && std::isinf(damage->bound.error);
    if (non_finite_operand || (signs.non_finite && op.is(kPole))) {
      damage->lead.obstruct(*failure.op, failure.why);
      follow_marked(step, output, carrier, {*damage}, found);
    } else if (damage->negligible_in(smooth ? intact(step, *carrier.input) : at::Tensor(),
                                     /*summed=*/replayable(step))) {
      damage->lead.acquit(step, Effect::agrees, Evidence::bound);
    } else {
      damage->lead.unsettle(*failure.op, failure.why);
    }
  }
  const bool lost_all = signs.flushes && all_zero(stats);
  if (signs.non_finite && !found.marked) {
    mark_singular(step, output, /*replayed=*/false, found);
    found.marked->lead.obstruct(*failure.op, failure.why);
  } else if (signs.saturates && op.is(kCasts)) {
    const double largest = Operands(step, scanner_).peak_of(step.inputs[0]);
    docket.convict(open(step, &output, {.cause = Cause::overflow, .value = largest}),
                   fault(Effect::in_output, Evidence::statistics, nullptr, stats));
  } else if (signs.saturates || signs.hides || lost_all) {
    open(step, &output,
         {.cause = signs.saturates ? Cause::overflow
                   : signs.hides   ? Cause::collapse
                                   : Cause::flush})
        .unsettle(*failure.op, failure.why);
  } else if (signs.flushes) {
    found.damage = std::make_shared<Damage>(means_, output.dtype, stats);
    found.damage->lead = open_flush(step, output, signs, /*routine=*/true);
    found.damage->bound = {flush_limit(*signs.format), true};
  }
}

/// Keeps what is needed to work out the true values later, at the cost of the oldest such recipes.
void Judge::postpone(const std::shared_ptr<Damage>& damage) {
  constexpr size_t kMostRecipes = 16384;
  damage->keep_recipe();
  if (recipes_.size() >= sweep_recipes_at_) {
    std::erase_if(recipes_, [](const auto& waiting) { return waiting.expired(); });
    sweep_recipes_at_ = 2 * recipes_.size() + 16;
  }
  for (; !recipes_.empty() && (means_.operands.room() < 0 || recipes_.size() > kMostRecipes);
       recipes_.pop_front()) {
    if (const auto oldest = recipes_.front().lock()) oldest->forget_recipe();
  }
  if (means_.bytes == 0) damage->forget_recipe();
  recipes_.push_back(damage);
}

}  // namespace halfwatch::detail
