// The way of a step through the judge, and what becomes of suspects that no op consumes.

#include "verdict/judge.h"

#include <algorithm>

#include "core/quiet.h"
#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

using Form = Marked::Form;

constexpr size_t kMostDropped = 1024;

bool is_auxiliary(const Step& step, const Value& output) {
  return output.position > 0 && step.op->is(kAuxiliary);
}

bool has_non_finite(const Value& value) {
  return value.ticket.stats && non_finite(*value.ticket.stats) > 0;
}

/// Whether the op has taken the whole suspect off the program's hands.
Use use_of(const Step& step, const Suspect& suspect, const Value& input, const Stats& viewed) {
  const Op& op = *step.op;
  if (step.recorded) return Use::consumed;
  if (op.is(kTestsFinite)) return Use::tested;
  const Value& output = step.outputs[0];
  const bool all =
      input.whole || (non_finite(viewed) > 0 && non_finite(viewed) >= non_finite(suspect.stats));
  const bool leaves_some = output.dtype == at::kBool || (op.is(kPicks) && !has_non_finite(output));
  return all && !leaves_some ? Use::consumed : Use::passed_over;
}

}  // namespace

Judge::Judge(const Options& options, Verdicts& verdicts, Scanner& scanner, const Namer& namer,
             bool shortcuts)
    : docket(verdicts, namer), options_(options), scanner_(scanner), means_(options.replay_bytes) {
  means_.shortcuts = shortcuts;
}

void Judge::judge(Step& step) {
  const Op& op = *step.op;
  begin(step.serial);
  if (op.is(kAllocates)) {
    for (const Value& output : step.float_outputs()) output.storage->unwritten = output.numel;
    return;
  }
  // The ops inside have been judged; what is left is a fault in the custom op's own code.
  if (step.seen_inside && std::ranges::none_of(step.outputs, [](const Value& output) {
        return has_non_finite(output) && !output.storage->suspect();
      })) {
    return;
  }
  if (step.outputs.empty()) {  // item(), or under an analysis a view
    for (const Value& input : step.inputs) {
      if (step.reads_out && input.storage->damage)
        input.storage->damage->use = std::max(input.storage->damage->use, Use::tested);
    }
    return;
  }
  if (op.is(kEndsScaledStep)) docket.convict_postponed();

  c10::SmallVector<Found, 1> found(step.outputs.size());
  Carriers carriers;
  std::exception_ptr failure;
  try {
    const Quiet quiet;
    trace(step);
    carriers = find_carriers(step);
    if (step.recorded) {
      judge_result(step, carriers);
    } else if (op.is(kChecksGradients)) {
      check_gradients(step, carriers);
    }
    for (size_t i = 0; i < found.size() && !step.recorded && !op.is(kCollective); ++i) {
      Value& output = step.outputs[i];
      if (!is_auxiliary(step, output) && (output.ticket.stats || !output.floating())) {
        examine(step, output, carriers, found[i]);
      } else if (has_non_finite(output) && (found[0].marked || found[0].damage)) {
        const Lead& lead = found[0].marked ? found[0].marked->lead : found[0].damage->lead;
        found[i].marked =
            std::make_shared<Marked>(Suspect{lead, *output.ticket.stats, Use::consumed});
      }
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }

  for (const Carrier& carrier : carriers) {
    for (Suspect* suspect : carrier.suspects()) {
      if (failure) suspect->lead.unsettle(op, Obstacle::operand_lost);
      suspect->use = std::max(suspect->use, use_of(step, *suspect, *carrier.input, carrier.stats));
    }
  }
  carriers.clear();
  for (size_t i = 0; i < found.size() && !step.recorded; ++i)
    record(step, step.outputs[i], std::move(found[i]));
  if (failure) std::rethrow_exception(failure);
}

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
          (hides && foreign))
        stats = operands.exactly(input, /*afresh=*/true);
    }
    Carrier carrier{&input, stats != nullptr ? *stats : Stats(), storage.damage, storage.marked};
    const auto pass_over = [&](auto& suspect) {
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
    if (carrier.damage && !carrier.damage->lead_in(input)) pass_over(carrier.damage);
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
  // Whatever an infinity stood for lies beyond the limit, which is bound enough to follow it.
  const bool bias =
      only_neg_inf(stats) && (op.is(kAttention) ? input.position == 3
                                                : op.is(kAdds | kCopies | kSoftmax | kBackward) ||
                                                      (op.is(kAddsBias) && input.position == 0));
  if (stats.nan > 0 || unwritten || bias) {
    carrier.marked = std::make_shared<Marked>(Suspect{lead, stats},
                                              bias && !unwritten ? Form::mask : Form::unknown);
    return;
  }
  carrier.damage = std::make_shared<Damage>(means_, stats);
  carrier.damage->lead = lead;
  carrier.damage->stand_in =
      std::min(kSaturation * limits(input.dtype).max, limits(at::kDouble).max);
}

/// A GradScaler skips the step if it finds Inf or NaN in a gradient.
void Judge::check_gradients(Step& step, const Carriers& carriers) {
  for (const Value& input : step.inputs) input.storage->gradient = true;
  if (std::ranges::none_of(step.outputs, has_non_finite)) return;
  for (const Carrier& carrier : carriers) {
    for (const Suspect* suspect : carrier.suspects()) {
      if (non_finite(carrier.stats) > 0) convict_as_result(*suspect, carrier.stats);
    }
  }
  docket.skip_step(step);
}

void Judge::convict_as_result(const Suspect& suspect, const Stats& stats) {
  docket.convict(suspect.lead, fault(Effect::in_result, suspect.lead->basis, nullptr, stats));
}

void Judge::judge_result(Step& step, const Carriers& carriers) {
  results_known_ |= step.index == 0;
  if (carriers.empty()) return;
  const Carrier& carrier = carriers[0];
  if (carrier.marked) convict_as_result(*carrier.marked, carrier.stats);
  if (!carrier.damage || carrier.damage->lead->closed()) return;
  const bool may_be_mask = carrier.input->mask && carrier.stats.nan == 0;
  const bool all_of_it = carrier.input->whole && carrier.damage->recipe &&
                         carrier.damage->survey.any() && carrier.damage->survey.harm > Harm::none;
  if (all_of_it || (non_finite(carrier.stats) > 0 && !carrier.marked && !may_be_mask))
    return convict_as_result({carrier.damage->lead_in(*carrier.input), {}}, carrier.stats);
  Value& output = step.outputs[0];
  Found found;
  Signs signs;
  signs.format = output.floating() ? &limits(output.dtype) : nullptr;
  signs.peak = peak(carrier.stats);
  const auto damage = follow_damage(step, output, carriers, signs, found);
  if (damage && damage->survey.harm > Harm::none) convict_as_result(*damage, carrier.stats);
}

void Judge::record(const Step& step, const Value& output, Found found) {
  Storage& storage = *output.storage;
  const Suspect* suspect =
      found.marked ? static_cast<Suspect*>(found.marked.get()) : found.damage.get();
  if (suspect != nullptr && !suspect->lead->routine && options_.strict && options_.synchronous) {
    // It is a finding however it ends, so the program can be stopped right here.
    docket.convict(suspect->lead,
                   fault(Effect::in_output, Evidence::statistics, nullptr, suspect->stats),
                   /*now=*/true);
  }
  if (found.marked && has_non_finite(output) && found.marked->lead->diagnosis.backward &&
      !step.backward && step.op->is(kMutates) && !storage.gradient && !storage.suspect()) {
    docket.convict(found.marked->lead,
                   fault(Effect::in_weights, Evidence::statistics, &step, found.marked->stats),
                   /*now=*/true);
  }
  if (step.op->is(kCollective)) {
    // What it holds now is the work of all ranks, so its true values are gone.
    if (const auto damage = std::exchange(storage.damage, nullptr);
        damage && non_finite(damage->stats) > 0) {
      storage.marked = std::make_shared<Marked>(Suspect{damage->lead, damage->stats});
    } else if (damage && damage->survey.harm > Harm::none) {
      damage->lead.unsettle(*step.op, Obstacle::not_repeatable);
    }
  } else if (output.whole) {
    if (storage.marked && storage.marked->lead->diagnosis.cause == Cause::nan_literal) {
      storage.marked->use = Use::consumed;  // it was written only to be overwritten
      storage.marked->lead.acquit(step, Effect::overwritten, Evidence::bound);
    }
    if (storage.suspect()) retire(storage, /*alive=*/false);
    storage.damage = std::move(found.damage);
    storage.marked = std::move(found.marked);
  } else {
    storage.damage = Damage::overwritten(std::move(storage.damage), output, found.damage);
    if (storage.marked) storage.marked->use = std::max(storage.marked->use, Use::passed_over);
    if (found.marked && (!storage.marked || storage.marked->form == Form::zeros ||
                         blame_priority(found.marked->lead, found.marked->stats) >=
                             blame_priority(storage.marked->lead, storage.marked->stats))) {
      storage.marked = std::move(found.marked);
    }
  }
  end_write(step, output);
  if (storage.suspect() && !std::exchange(storage.listed, true)) listed_.push_back(output.storage);
}

/// A suspect that no op has consumed may be a result.
void Judge::retire(Storage& storage, bool alive) {
  const auto marked = std::exchange(storage.marked, nullptr);
  const auto damage = std::exchange(storage.damage, nullptr);
  const auto judge = [&](const Suspect& suspect) {
    if (suspect.use == Use::consumed || (suspect.use == Use::passed_over && !alive)) return;
    // A mask that an exception cut off from its softmax is no fault.
    if (last_op_threw_ && &suspect == marked.get() && marked->form == Form::mask) return;
    if (suspect.use == Use::passed_over && non_finite(suspect.stats) > 0 &&
        !storage.scanned.whole) {
      const Quiet quiet;
      const at::Tensor all = contents(storage);
      if (all.defined() && non_finite(scanner_.scan(all)) == 0) return;  // it has been overwritten
    }
    // Of a flushed tensor that is no result, such as a cache, small rows may be lost.
    const bool dropped = &suspect == damage.get() && suspect.lead->kind() == Kind::underflow &&
                         suspect.use != Use::tested && non_finite(suspect.stats) == 0 &&
                         (!alive || damage->bound.error <= kTolerance * peak(suspect.stats));
    if (dropped && dropped_.size() < kMostDropped) return dropped_.push_back(suspect);
    convict_as_result(suspect, suspect.stats);
  };
  if (marked) judge(*marked);
  if (damage && damage->survey.harm > Harm::none) judge(*damage);
}

void Judge::retire_dead(int64_t serial) {
  constexpr size_t kAlways = 16;
  if (listed_.size() > kAlways && listed_.size() < retire_at_) return;
  std::erase_if(listed_, [&](const std::shared_ptr<Storage>& storage) {
    // This step, or one still waiting for its statistics, may have used it.
    if (storage->weak.expired() && std::max(storage->last_use, storage->last_write) < serial)
      retire(*storage, /*alive=*/false);
    storage->listed = storage->suspect();
    return !storage->listed;
  });
  retire_at_ = 2 * listed_.size();
}

void Judge::finish() {
  for (const auto& waiting : std::exchange(recipes_, {})) {  // they keep storages alive
    if (const auto damage = waiting.lock()) damage->forget_recipe();
  }
  for (const auto& storage : std::exchange(listed_, {})) retire(*storage, !storage->weak.expired());
  for (const Suspect& suspect : std::exchange(dropped_, {})) {
    if (!results_known_) convict_as_result(suspect, suspect.stats);
  }
  docket.convict_postponed();
}

Lead Judge::open(Step& step, const Value* output, Diagnosis diagnosis) {
  const Operands operands(step, scanner_);
  for (Value& input : step.float_inputs() | std::views::take(8)) {
    // Masks overflow in every layer of healthy models, and on a GPU each scan here is a wait.
    const bool frequent =
        diagnosis.cause == Cause::mask_overflow || diagnosis.cause == Cause::near_limit;
    if (!frequent || (input.tensor.defined() && input.tensor.is_cpu())) operands.exactly(input);
  }
  return docket.open(step, output, std::move(diagnosis));
}

void Judge::note_near_miss(Step& step, const Value& output, double largest, const Limits& format) {
  if (largest <= format.max * near_miss_ || largest >= format.max) return;
  open(step, &output, {.cause = Cause::near_limit, .value = largest, .format = &format})
      .acquit(step, Effect::none, Evidence::statistics);
}

}  // namespace halfwatch::detail
