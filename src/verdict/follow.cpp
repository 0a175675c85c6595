// From an op's suspect operands, and its own signs, to what its output holds.

#include <algorithm>

#include "core/sites.h"
#include "scan/tensor.h"
#include "verdict/judge.h"

namespace halfwatch::detail {
namespace {

using Action = Ruling::Action;
using Form = Marked::Form;

Stats stats_of(const Value& output) { return output.ticket.stats.value_or(Stats()); }

/// What a product does to a mask in that operand, at the least.
double scaling(const Step& step, const Value& mask) {
  if (!step.op->is(kProduct)) return 1;
  const bool divides = step.op->is(kDivides);
  double factor = 1;
  for (const double scalar : step.scalars())
    factor *= divides ? 1 / std::abs(scalar) : std::abs(scalar);
  for (const Value& input : step.float_inputs()) {
    const Stats* stats = &input != &mask && !input.shape.empty() ? input.known() : nullptr;
    if (stats != nullptr && !all_zero(*stats))
      factor *= divides ? 1 / peak(*stats) : stats->min_abs;
  }
  return factor;
}

/// Memory that the program has lent may be gone once the op has returned.
bool can_wait(const Step& step) {
  return std::ranges::all_of(step.inputs, [](const Value& input) {
    return input.saved.defined() || !input.tensor.defined() ||
           storage_of(input.tensor)->resizable();
  });
}

/// Whether the op adds something to a sound tensor of the output's size, as a residual sum does.
bool joins_sound_term(const Step& step, const Value& output) {
  return step.op->is(kAdds) && std::ranges::any_of(step.inputs, [&](const Value& input) {
           const auto& damage = input.storage->damage;
           return input.numel == output.numel && input.numel > 1 &&
                  (!damage || damage->lead->routine);
         });
}

/// An overflow that has made an output wrong, and may yet be drowned.
bool reprieved(const Damage& damage) {
  return damage.lead->state == Origin::State::accused && damage.lead->kind() != Kind::underflow;
}

}  // namespace

void Judge::examine(Step& step, Value& output, const Carriers& all, Found& found) {
  const Op& op = *step.op;
  const Stats stats = stats_of(output);
  Carriers carriers;
  std::ranges::copy_if(all, std::back_inserter(carriers),
                       [&](const Carrier& one) { return step.feeds(*one.input, output); });
  if (output.from.unwritten && carriers.empty()) return;  // it may be garbage, and is only moved

  bool aftermath = false;
  for (Carrier& carrier : carriers) {
    if (carrier.marked) follow_marked(step, output, carrier, *carrier.marked, found);
    if (carrier.damage && reprieved(*carrier.damage) && joins_sound_term(step, output) &&
        peak(carrier.stats) > kTolerance * peak(stats)) {
      docket.convict(carrier.damage->lead, {});  // it is too large a part of the sum to drown
    }
    if (carrier.damage && carrier.damage->lead->closed())
      follow_marked(step, output, carrier, {*std::exchange(carrier.damage, nullptr)}, found);
    aftermath |= found.marked && found.marked->lead->closed();
  }
  if (aftermath && non_finite(stats) > 0) {
    for (const Carrier& carrier : carriers) {
      if (carrier.damage) docket.merge(carrier.damage->lead);
    }
    return;
  }
  if (op.is(kChecksGradients)) {  // from here on they are results, to be judged as they are
    for (const Carrier& carrier : carriers) {
      const auto& damage = carrier.damage;
      if (damage && damage->survey.harm > Harm::none) convict_as_result(*damage, damage->stats);
    }
    return;
  }

  Signs signs = detect(Operands(step, scanner_), output, output.mask, means_.shortcuts);
  if (aftermath) signs.flushes = signs.inside = signs.hides = false;
  if (signs.mask_overflows && !found.marked) {
    const Lead lead = open(step, &output, {.cause = Cause::mask_overflow});
    lead->basis = Evidence::mask;
    found.marked = std::make_shared<Marked>(Suspect{lead, stats}, Form::mask);
  }
  if (signs.honest_pole) mark_singular(step, output, /*replayed=*/true, found);
  if (signs.need_replay() || signs.flushes ||
      std::ranges::any_of(carriers, [](const Carrier& one) { return one.damage != nullptr; }))
    found.damage = follow_damage(step, output, carriers, signs, found);
  if (found.marked && found.marked->form != Form::unknown && stats.nan == 0) output.mask = true;

  // Nothing sound is left to select, so there is no need to wait for the end of the run.
  const Suspect* suspect = found.damage && !found.marked ? static_cast<Suspect*>(found.damage.get())
                                                         : found.marked.get();
  if (suspect != nullptr && stats.nan == stats.numel && stats.nan > 0 && op.is(kMixes))
    docket.convict(suspect->lead, fault(Effect::all_nan, suspect->lead->basis, &step, stats));
  if (signs.format != nullptr && non_finite(stats) == 0 && c10::elementSize(output.dtype) > 1 &&
      !step.inputs.empty() &&
      (!op.is(kCopies | kGuards) || output.from.narrowed.index == step.index)) {
    note_near_miss(step, output, reach_of(stats, 1, output.mask), *signs.format);
  }
}

void Judge::follow_marked(Step& step, const Value& output, const Carrier& carrier,
                          const Marked& marked, Found& found) {
  const Op& op = *step.op;
  const Lead& lead = marked.lead;
  const Stats stats = stats_of(output);
  const auto pass_on = [&](Lead next, Form form, double scale) {
    const Lead other = found.marked ? found.marked->lead : Lead();
    const bool wins =
        !other || blame_priority(next, carrier.stats) > blame_priority(other, found.blamed);
    if (other && other.origin() != next.origin()) docket.merge(wins ? other : next);
    if (!wins) return;
    found.marked = std::make_shared<Marked>(Suspect{std::move(next), stats}, form, scale);
    found.blamed = carrier.stats;
  };
  if (lead->closed()) {  // all that matters is not to blame the consequences on others
    if (non_finite(stats) > 0) {
      if (non_finite(carrier.stats) > 0 || op.is(kPole)) pass_on(lead, Form::unknown, 1);
    } else if (stats.zeros > 0 && op.is(kProduct | kCopies | kMixes | kPole)) {
      Docket::extend(lead, step, stats);
      pass_on(lead, Form::zeros, 1);
    }
    return;
  }
  const double scale = marked.scale * scaling(step, *carrier.input);
  const Ruling ruling = rule_on(
      marked.form, lead->kind(), scale, lead->kind() == Kind::bad_input && lead.only_copied(),
      {op.traits, carrier.input->position, carrier.stats, output.floating() ? &stats : nullptr,
       output.dtype == at::kBool, output.floating() ? limits(output.dtype).max : 0});
  switch (ruling.action) {
    case Action::pass_on:
      docket.capture(lead, step);
      return pass_on(
          lead.through(step),
          marked.form == Form::mask && !only_neg_inf(stats) ? Form::unknown : marked.form, scale);
    case Action::acquit:
      return lead.acquit(step, ruling.effect, ruling.evidence);
    case Action::convict:
      docket.convict(lead.through(step), fault(ruling.effect, ruling.evidence, &step, stats));
      return follow_marked(step, output, carrier, marked, found);
    case Action::unsettle:
      return lead.unsettle(op, Obstacle::not_repeatable);
    case Action::none:
      return;
  }
}

std::shared_ptr<Damage> Judge::follow_damage(Step& step, Value& output, const Carriers& carriers,
                                             const Signs& signs, Found& found) {
  auto damage = std::make_shared<Damage>(means_, stats_of(output));
  Damage::Recipe& recipe = damage->recipe.emplace(&step, &output - step.outputs.data(), signs,
                                                  Damage::Operands(step.inputs.size()));
  bool non_finite_operand = false;
  bool costly_reprieve = false;
  for (const Carrier& carrier : carriers) {
    if (!carrier.damage) continue;
    costly_reprieve |= reprieved(*carrier.damage) &&
                       (step.op->is(kMixes | kAttention) || !carrier.damage->complete);
    recipe.operands[carrier.input - step.inputs.data()] = carrier.damage;
    recipe.signs.floor =
        std::max(recipe.signs.floor, error_floor(*carrier.damage->lead->diagnosis.format));
    if (!carrier.damage->complete)
      damage->depth = std::max(damage->depth, carrier.damage->depth + 1);
    non_finite_operand |= non_finite(carrier.stats) > 0 && std::isinf(carrier.damage->bound.error);
  }
  try {
    const bool waits = means_.shortcuts && can_wait(step);
    const bool deep = damage->depth >= kLongestWait / 2;
    if ((waits && non_finite_operand && damage->stats.nan > 0) ||
        (costly_reprieve && can_wait(step) && !deep && !signs.need_replay() && !step.recorded &&
         !step.op->is(kAdds))) {
      // A NaN or a wrong value mostly lives on, and then its true values are never needed.
      damage->lead = damage->inherited_lead().through(step);
      damage->survey.harm = Harm::as_result;
    } else if (!means_.shortcuts || signs.need_replay() ||
               !settle_by_bound(step, output, *damage) ||
               ((!waits || deep) && damage->bound.error > 0 && !step.recorded &&
                replayable(step))) {
      settle_by_replay(step, output, *damage, found);
    }
  } catch (const NoReplay& failure) {
    do_without_replay(step, output, carriers, signs,
                      {failure.why, failure.op != nullptr ? failure.op : step.op}, found);
    return std::move(found.damage);
  }
  for (const auto& operand : recipe.operands) {
    if (!operand) continue;
    const bool harmed = damage->survey.inherited > 0 ? damage->survey.harm > Harm::none
                                                     : damage->bound.error == HUGE_VAL;
    const Evidence evidence = damage->complete && operand->lead->basis == Evidence::replay
                                  ? Evidence::replay
                                  : Evidence::bound;
    if (!harmed)
      operand->lead.acquit(step, step.op->is(kSelects) ? Effect::discarded : Effect::agrees,
                           evidence);
    if (harmed && operand->lead.origin() != damage->lead.origin()) docket.merge(operand->lead);
  }
  if (damage->bound.error == 0) return nullptr;
  if (non_finite(damage->stats) > 0) docket.capture(damage->lead, step);
  if (damage->complete || step.recorded || damage->lead->closed()) {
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
  const auto rows_reach = [&](double least) {
    const at::Tensor tensor = intact(step, output);
    return tensor.defined() && every_row_reaches(tensor, least);
  };
  const double small = carried.small();
  carried.zeros_only =
      carried.zeros_only || !(stats.min_abs <= small) || (signs.mixes && rows_reach(small));
  if (carried.zeros_only && stats.zeros == 0) carried.error = 0;
  if (carried.error > 0 && step.op->is(kAdds | kReplaces) && !signs.flushes && replayable(step) &&
      output.tensor.defined() && output.tensor.is_cpu()) {
    // Most flushed values end here, added to something larger, and a look at the places shows that.
    Replayer replayer = damage.replayer();
    if (damage.suspect_parts(replayer).empty()) carried.error = 0;
  }
  const double own = !signs.flushes         ? 0
                     : signs.flushed_scalar ? std::abs(*signs.flushed_scalar)
                                            : flush_limit(*signs.format);
  const double error = carried.error + own;
  if (error > 0 &&
      (error > std::max(signs.floor, error_floor(*signs.format)) ||
       error > kTolerance * signs.peak) &&
      !rows_reach(error / kTolerance))
    return false;

  damage.bound = {error, carried.zeros_only || carried.error == 0};
  if (signs.flushes) recipe.own = open_flush(step, output, signs, /*routine=*/true);
  damage.lead = carried.error > 0 ? damage.inherited_lead().through(step) : recipe.own;
  if (signs.flushed_scalar) recipe.own.acquit(step, Effect::agrees, Evidence::bound);
  return true;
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
  }
  const Stats& singular = survey.singular;
  const bool masks =
      output.mask && singular.nan == 0 && (singular.pos_inf == 0 || !step.op->is(kPole));
  if (recipe.signs.non_finite && non_finite(singular) > 0 && !masks && !found.marked)
    mark_singular(step, output, /*replayed=*/true, found);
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
  if (joins_sound_term(step, output) || reacts || docket.any_convicted() ||
      step.index > damage.lead->diagnosis.outcome.index + kLongestReprieve)
    docket.convict(damage.lead, {});
}

/// Statistics can still convict, and show that an op has discarded a value.
void Judge::do_without_replay(Step& step, Value& output, const Carriers& carriers,
                              const Signs& signs, const NoReplay& failure, Found& found) {
  const Op& op = *step.op;
  const Stats stats = stats_of(output);
  // A pointwise op or a choice can make anything of one small element.
  const bool smooth = !replayable(step) || (output.floating() && !op.is(kPointwise));
  for (const Carrier& carrier : carriers) {
    Damage* damage = carrier.damage.get();
    if (damage == nullptr) continue;
    if (damage->lead->state == Origin::State::accused) docket.convict(damage->lead, {});
    const bool non_finite_operand =
        non_finite(carrier.stats) > 0 && std::isinf(damage->bound.error);
    if (non_finite_operand || (signs.non_finite && op.is(kPole))) {
      damage->lead.obstruct(*failure.op, failure.why);
      follow_marked(step, output, carrier, {*damage}, found);
    } else if (damage->negligible_in(smooth ? intact(step, *carrier.input) : at::Tensor())) {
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
    found.damage = std::make_shared<Damage>(means_, stats);
    found.damage->lead = open_flush(step, output, signs, /*routine=*/true);
    found.damage->bound = {flush_limit(*signs.format), true};
  }
}

void Judge::mark_singular(Step& step, const Value& output, bool replayed, Found& found) {
  const Cause cause = classify_singularity(Operands(step, scanner_), output, replayed);
  const Lead lead = open(step, &output, {.cause = cause});
  if (replayed) lead->basis = Evidence::replay;
  const bool exact = lead->kind() == Kind::nan && (replayed || !step.op->is(kCustom));
  found.marked =
      std::make_shared<Marked>(Suspect{lead, stats_of(output)}, exact ? Form::pole : Form::unknown);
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
