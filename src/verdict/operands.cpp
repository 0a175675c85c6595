#include "verdict/operands.h"

#include <algorithm>

#include "scan/tensor.h"
#include "verdict/rework.h"
#include "verdict/taint_table.h"

namespace halfwatch::detail {
namespace {

using Form = StatsTaint::Form;

/// Whatever an infinity from outside stood for lies beyond the limit, which is bound enough to
/// follow it.
void give_stand_in(ReplayBudget& budget, TaintedOperand& operand, const Provenance& provenance) {
  const at::ScalarType dtype = operand.input->dtype;
  operand.shadow = std::make_shared<ShadowTaint>(budget, dtype, operand.stats);
  operand.shadow->provenance = provenance;
  operand.shadow->stand_in = std::min(kSaturation * limits(dtype).max, limits(at::kDouble).max);
  operand.sources = operand.shadow->sources_in(nullptr);
}

/// Whether such infinities, which were copied as if they were a mask, end in this op as numbers.
bool absorbs_copied_infinities(const Step& step, const TaintedOperand& operand) {
  const Provenance& provenance = operand.by_stats->provenance;
  return operand.by_stats->form == Form::unknown && provenance->kind() == Kind::bad_input &&
         !provenance->closed() && provenance.only_copied() && operand.stats.nan == 0 &&
         !step.handling(*operand.input).any(Handling::copies) && step.outputs[0].floating() &&
         std::ranges::none_of(step.outputs, has_non_finite);
}

/// For Inf or NaN that no watched op made.
void taint_outside(const Context& context, TaintedOperand& operand) {
  const Step& step = context.observed.step;
  const Value& input = *operand.input;
  const Handling handling = step.handling(input);
  const bool unwritten = input.storage->unwritten > 0;
  const auto moved = [](const Value& output) { return output.garbage && has_non_finite(output); };
  if (unwritten && !step.recorded && (step.scattered || std::ranges::any_of(step.outputs, moved)))
    return;
  if (const auto& [saved, stats, when] = context.origins.saved_for_backward;
      step.backward && input.storage->writer == nullptr && saved && when == step.training_step &&
      (saved->closed() || !saved->proof)) {
    context.say(saved, in_result(saved, stats));  // what is differentiated is a result
    operand.by_stats = std::make_shared<StatsTaint>(Taint{saved, operand.stats}, Form::unknown);
    return;
  }
  const Provenance provenance =
      context.open(nullptr, {.cause = unwritten ? Cause::unwritten_operand : Cause::bad_operand,
                             .format = &limits(input.dtype),
                             .operand = static_cast<size_t>(&input - step.inputs.data())});
  provenance->excluded |= input.storage->excluded;
  if (const Formula* formula = step.op->formula)
    provenance->place_at(formula->first_reader(input.position), step);
  context.say(provenance, Carry{});
  const bool bias = only_neg_inf(operand.stats) && handling.any(Handling::takes_mask) &&
                    !unwritten && !step.recorded;
  if (operand.stats.nan == 0 && !unwritten && !bias)
    return give_stand_in(context.budget, operand, provenance);
  operand.by_stats = std::make_shared<StatsTaint>(Taint{provenance, operand.stats},
                                                  bias ? Form::mask : Form::unknown);
}

/// Whether the op's output is still at the format's limit, where a clamp has left its operand.
bool stays_at(const Limits& format, const Step& step) {
  const Stats stats = stats_of(step.outputs[0]);
  const Limits* const reached = limit_near(stats.min, stats.max);
  return !step.recorded && !step.model().mixes(*step.op) && reached != nullptr &&
         reached->max == format.max;
}

/// Lets go of the taints that the op does not meet.
void drop_unmet(const Context& context, TaintedOperand& operand, Uses& uses) {
  const Step& step = context.observed.step;
  const Value& input = *operand.input;
  const auto pass_over = [&](auto& taint, const Proof& proof) {
    if (input.whole || !step.compiled)
      uses.emplace_back(taint, step.recorded ? Use::consumed : Use::passed_over);
    if (step.recorded || !input.whole)
      context.say(taint->provenance, cleared(proof, Effect::discarded, &step));
    taint = nullptr;
  };
  if (auto& taint = operand.by_stats) {
    const auto gone = Proof::by_absence(taint->form == Form::zeros ? operand.stats.zeros
                                                                   : non_finite(operand.stats));
    if (gone) pass_over(taint, *gone);
  }
  auto& taint = operand.shadow;
  if (!taint) return;
  if (is_overdue(*taint)) work_out_overdue(*taint);
  operand.sources = taint->sources_in(&input);
  if (c10::toRealValueType(taint->dtype) !=
      c10::toRealValueType(input.dtype)) {  // its bits are read as they are
    if (taint->harm > Harm::none)
      context.say(taint->provenance, Unknown{step.op, Obstacle::not_repeatable});
    pass_over(taint, Proof::assumed(Assumption::small_in_its_row));
    return;
  }
  const auto gone = Proof::by_absence(std::ssize(operand.sources));
  for (const Source& source : gone || step.recorded ? taint->sources_in(nullptr) : Sources()) {
    if (const auto left_out = Proof::by_absence(count_of(source, operand.sources)))
      context.say(source.provenance, cleared(*left_out, Effect::discarded, &step));
  }
  if (gone) return pass_over(taint, *gone);
  if (step.op->is(kStepsOptimizer)) {  // which is too large to run again for any real model
    const double epsilon = number_in(step.op->argument(step.args, "eps")).value_or(1);
    if (const auto lost = Proof::by_bound(taint->bound.error, optimizer_floor(epsilon))) {
      for (const Source& source : operand.sources)
        context.say(source.provenance, cleared(*lost, Effect::agrees, &step));
      uses.emplace_back(std::exchange(taint, nullptr), Use::consumed);
      return;
    }
  }
  if (taint->clipped_for != nullptr && !stays_at(*taint->clipped_for, step)) taint = nullptr;
}

}  // namespace

Provenance Context::open(const Value* output, Diagnosis diagnosis) const {
  for (Value& input : observed.step.float_inputs() | std::views::take(8)) {
    // Masks overflow in every layer of healthy models, and on a GPU each scan here is a wait.
    const bool frequent =
        diagnosis.cause == Cause::mask_overflow || diagnosis.cause == Cause::near_limit;
    if (!frequent || input.device.is_cpu()) observed.exactly(input);
  }
  return origins.describe(observed.step, output, std::move(diagnosis));
}

TaintedOperands find_tainted(const Context& context, Uses& uses) {
  const Observed& observed = context.observed;
  Step& step = observed.step;
  for (Value& input : step.float_inputs()) {
    if (input.storage->tainted() && !input.whole) observed.exactly(input);
  }
  bool unexplained = false;
  bool zeros = false;
  for (const Value& output : step.float_outputs()) {
    if (!output.ticket.stats || step.op->is_auxiliary(output.position)) continue;
    unexplained |=
        has_non_finite(output) &&
        (step.recorded || !no_new_overflow(step, output, ObservedCall(observed, output).result()));
    zeros |= stats_of(output).zeros > 0;
  }
  TaintedOperands found;
  for (Value& input : step.inputs) {
    Storage& storage = *input.storage;
    const bool mask = storage.lineage.mask;
    const Stats* stats = input.known();
    if (input.floating() && !storage.tainted()) {
      // Memory can change behind the watch's back, so records alone neither accuse nor clear it.
      const bool foreign = storage.writer == nullptr || storage.unwritten > 0;
      const bool doubtful = stats != nullptr && non_finite(*stats) > 0 && !mask;
      if ((unexplained && !(mask && stats != nullptr)) || doubtful ||
          (foreign && zeros && step.handling(input).any(Handling::pole)))
        stats = observed.exactly(input, /*afresh=*/true);
    }
    TaintedOperand operand{&input, stats != nullptr ? *stats : Stats(), storage.shadow_taint,
                           storage.stats_taint};
    if (stats == nullptr && storage.tainted())
      operand.stats = operand.by_stats ? operand.by_stats->stats : operand.shadow->stats;
    drop_unmet(context, operand, uses);
    if (operand.by_stats && !operand.shadow && absorbs_copied_infinities(step, operand)) {
      const auto copied = std::exchange(operand.by_stats, nullptr);
      uses.emplace_back(copied, input.whole ? Use::consumed : Use::passed_over);
      give_stand_in(context.budget, operand, copied->provenance);
    }
    const bool meant = storage.lineage.mask && operand.stats.nan == 0;
    if (input.floating() && !operand.shadow && !operand.by_stats && non_finite(operand.stats) > 0 &&
        !meant)
      taint_outside(context, operand);
    if (operand.shadow || operand.by_stats) found.push_back(std::move(operand));
  }
  return found;
}

}  // namespace halfwatch::detail
