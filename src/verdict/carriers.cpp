// What an op read: masks, the suspects in its operands, and Inf or NaN from outside.

#include <algorithm>

#include "scan/tensor.h"
#include "verdict/fused.h"
#include "verdict/judge.h"

namespace halfwatch::detail {
namespace {

using Form = Marked::Form;

/// Whatever an infinity from outside stood for lies beyond the limit, which is bound enough to
/// follow it.
std::shared_ptr<Damage> stand_in(Means& means, const Value& input, const Stats& stats, Lead lead) {
  auto damage = std::make_shared<Damage>(means, input.dtype, stats);
  damage->lead = std::move(lead);
  damage->stand_in = std::min(kSaturation * limits(input.dtype).max, limits(at::kDouble).max);
  return damage;
}

/// Whether such infinities, which were copied as if they were a mask, end in this op as numbers.
bool absorbs_copied_infinities(const Step& step, const Marked& marked, const Stats& stats) {
  const Lead& lead = marked.lead;
  return marked.form == Form::unknown && lead->kind() == Kind::bad_input && !lead->closed() &&
         lead.only_copied() && stats.nan == 0 && !step.op->is(kSelects) &&
         step.outputs[0].floating() && std::ranges::none_of(step.outputs, has_non_finite);
}

}  // namespace

void Judge::trace(Step& step) {
  const Op& op = *step.op;
  const bool masked = std::ranges::any_of(step.outputs, [](const Value& output) {
    const Stats stats = output.ticket.stats.value_or(Stats());
    return stats.min <= -kMaskMagnitude || infinite(stats) > 0;
  });
  for (Value& input : step.float_inputs()) {
    Storage& storage = *input.storage;
    if (input.ticket.stats) storage.scanned_outside(input, *input.ticket.stats);
    if (masked && Lineage::passes_mask(op, input.position) && !op.is(kPicks))
      Operands(step, scanner_).covering(input);
    // A literal may come in a tensor of its own.
    const Stats* lone = input.numel == 1 && storage.writer == nullptr ? input.known() : nullptr;
    storage.mask |=
        lone != nullptr && lone->pos_inf > 0 && op.is(kCopies | kGuards) && !op.is(kCasts);
    input.mask = storage.mask;
  }
  for (Value& output : step.float_outputs()) {
    output.from = provenance_of(step, output);
    // The padding of a logsumexp may be garbage.
    output.from.unwritten |=
        op.is(kPadsStatistics) && is_auxiliary(step, output) && stats_of(output).nan > 0;
    output.mask = output.from.mask |= is_auxiliary(step, output) && has_non_finite(output);
  }
}

Judge::Carriers Judge::find_carriers(Step& step) {
  const Operands operands(step, scanner_);
  bool non_finite_output = false;
  bool hides = false;
  for (Value& input : step.float_inputs()) {
    if (input.storage->suspect() && !input.whole) operands.exactly(input);
  }
  for (const Value& output : step.float_outputs()) {
    if (!output.ticket.stats || is_auxiliary(step, output)) continue;
    const Stats& stats = *output.ticket.stats;
    non_finite_output |= non_finite(stats) > 0 && !explained(operands, output);
    hides |= stats.zeros > 0 && (step.op->is(kPole) || (all_zero(stats) && !step.op->is(kCopies)));
  }
  Carriers carriers;
  for (Value& input : step.inputs) {
    Storage& storage = *input.storage;
    const Stats* stats = input.known();
    if (input.floating() && !storage.suspect()) {
      // Memory can change behind the watch's back, so records alone neither accuse nor clear it.
      const bool foreign = storage.writer == nullptr || storage.unwritten > 0;
      const bool doubtful = stats != nullptr && non_finite(*stats) > 0 && !storage.mask;
      if ((non_finite_output && !(storage.mask && stats != nullptr)) || doubtful ||
          (foreign && (hides || fused::may_hide_infinity(step, input))))
        stats = operands.exactly(input, /*afresh=*/true);
    }
    Carrier carrier{&input, stats != nullptr ? *stats : Stats(), storage.damage, storage.marked};
    const auto pass_over = [&](auto& suspect) {
      if (input.whole || !step.compiled)
        suspect->use = std::max(suspect->use, step.recorded ? Use::consumed : Use::passed_over);
      if (step.recorded || !input.whole)
        suspect->lead.acquit(step, Effect::discarded, Evidence::bound);
      suspect = nullptr;
    };
    if (stats == nullptr && storage.suspect())
      carrier.stats = carrier.marked ? carrier.marked->stats : carrier.damage->stats;
    if (carrier.marked && (carrier.marked->form == Form::zeros ? carrier.stats.zeros
                                                               : non_finite(carrier.stats)) == 0)
      pass_over(carrier.marked);
    if (carrier.damage && carrier.damage->dtype != input.dtype) {  // its bits are read as they are
      if (carrier.damage->survey.harm > Harm::none)
        carrier.damage->lead.unsettle(*step.op, Obstacle::not_repeatable);
      pass_over(carrier.damage);
    }
    if (carrier.damage && !carrier.damage->lead_in(input)) pass_over(carrier.damage);
    if (carrier.marked && !carrier.damage &&
        absorbs_copied_infinities(step, *carrier.marked, carrier.stats)) {
      const auto marked = std::exchange(carrier.marked, nullptr);
      marked->use = std::max(marked->use, input.whole ? Use::consumed : Use::passed_over);
      carrier.damage = stand_in(means_, input, carrier.stats, marked->lead);
    }
    const bool meant = storage.mask && carrier.stats.nan == 0;
    if (!carrier.damage && !carrier.marked && non_finite(carrier.stats) > 0 && !meant)
      suspect_outside(step, carrier);
    if (carrier.damage || carrier.marked) carriers.push_back(std::move(carrier));
  }
  return carriers;
}

/// For Inf or NaN that no watched op made.
void Judge::suspect_outside(Step& step, Carrier& carrier) {
  const Op& op = *step.op;
  Value& input = *carrier.input;
  const Storage& storage = *input.storage;
  const bool unwritten = storage.unwritten > 0;
  if (unwritten && op.is(kCopies) && op.is(kMoves | kMutates)) return;  // it is only moved about
  const Stats& stats = carrier.stats;
  const Lead lead = open(step, nullptr,
                         {.cause = unwritten ? Cause::unwritten_operand : Cause::bad_operand,
                          .format = &limits(input.dtype),
                          .operand = static_cast<size_t>(&input - step.inputs.data())});
  lead->excluded |= storage.excluded;
  if (op.formula != nullptr) lead.place_at(op.formula->first_reader(input.position), step);
  const bool bias = only_neg_inf(stats) &&
                    (op.formula != nullptr ? (op.formula->traits[input.position] & kLimits) != 0
                     : op.is(kAttention)   ? input.position == 3
                                           : op.is(kAdds | kCopies | kSoftmax | kBackward) ||
                                                 (op.is(kAddsBias) && input.position == 0));
  if (stats.nan > 0 || unwritten || bias) {
    carrier.marked = std::make_shared<Marked>(Suspect{lead, stats},
                                              bias && !unwritten ? Form::mask : Form::unknown);
    return;
  }
  carrier.damage = stand_in(means_, input, stats, lead);
}

}  // namespace halfwatch::detail
