// From an op's suspect operands, and its own signs, to what its output holds.

#include <algorithm>

#include "core/sites.h"
#include "scan/tensor.h"
#include "verdict/fused.h"
#include "verdict/judge.h"

namespace halfwatch::detail {
namespace {

using Action = Ruling::Action;
using Form = Marked::Form;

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
    if (carrier.damage && carrier.damage->lead->reprieved() && non_finite(stats) > 0 &&
        !output.mask)
      docket.convict(carrier.damage->lead, {});  // things have only got worse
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
  const bool in_range = non_finite(stats) == 0 || (output.mask && only_neg_inf(stats));
  if (signs.format != nullptr && in_range && c10::elementSize(output.dtype) > 1 &&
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
  const uint64_t traits = fused::traits_on(step, *carrier.input, carrier.stats, stats);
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
      if (non_finite(carrier.stats) > 0 || (traits & kPole) != 0) pass_on(lead, Form::unknown, 1);
    } else if (stats.zeros > 0 && (traits & (kProduct | kCopies | kMixes | kPole)) != 0) {
      Docket::extend(lead, step, stats);
      pass_on(lead, Form::zeros, 1);
    }
    return;
  }
  const double scale = marked.scale * scaling(step, *carrier.input);
  const Ruling ruling = rule_on(
      marked.form, lead->kind(), scale, lead->kind() == Kind::bad_input && lead.only_copied(),
      {traits, carrier.input->position, carrier.stats, output.floating() ? &stats : nullptr,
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

void Judge::mark_singular(Step& step, const Value& output, bool replayed, Found& found,
                          const Place* inside) {
  const Cause cause = classify_singularity(
      Operands(step, scanner_), inside != nullptr ? *inside->op : *step.op, output, replayed);
  const Lead lead = open(step, &output, {.cause = cause});
  lead.place_at(inside, step);
  if (replayed) lead->basis = Evidence::replay;
  const bool exact = lead->kind() == Kind::nan && replayed;
  found.marked =
      std::make_shared<Marked>(Suspect{lead, stats_of(output)}, exact ? Form::pole : Form::unknown);
}

}  // namespace halfwatch::detail
