// The way of a step through the judge.

#include "verdict/judge.h"

#include <algorithm>

#include "core/quiet.h"
#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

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
  if (op.is(kReleases)) {
    Storage& storage = *step.inputs[0].storage;
    for (Suspect* suspect : Carrier{nullptr, {}, storage.damage, storage.marked}.suspects())
      suspect->use = std::max(suspect->use, Use::passed_over);
    retire(storage, /*alive=*/false);
    return storage.released();
  }
  // The ops inside have been judged; what is left is a fault in the custom op's own code.
  if (step.seen_inside && std::ranges::none_of(step.outputs, [](const Value& output) {
        return has_non_finite(output) && !output.storage->suspect();
      })) {
    return;
  }
  if (step.outputs.empty()) {  // item(), or under an analysis a view
    for (const Value& input : step.inputs) {
      if (!step.reads_out) break;
      for (Suspect* suspect :
           Carrier{nullptr, {}, input.storage->damage, input.storage->marked}.suspects())
        suspect->use = std::max(suspect->use, input.whole ? Use::read_out : Use::tested);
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
    const Use use = step.compiled ? Use::unread : Use::passed_over;
    if (storage.damage && storage.damage->dtype != output.dtype) retire(storage, /*alive=*/true);
    storage.damage = Damage::overwritten(storage.damage, output, found.damage, use);
    if (storage.marked) storage.marked->use = std::max(storage.marked->use, use);
    if (found.marked && (!storage.marked || storage.marked->form == Marked::Form::zeros ||
                         blame_priority(found.marked->lead, found.marked->stats) >=
                             blame_priority(storage.marked->lead, storage.marked->stats))) {
      storage.marked = std::move(found.marked);
    }
  }
  end_write(step, output);
  if (storage.suspect() && !std::exchange(storage.listed, true)) listed_.push_back(output.storage);
}

Lead Judge::open(Step& step, const Value* output, Diagnosis diagnosis) {
  const Operands operands(step, scanner_);
  for (Value& input : step.float_inputs() | std::views::take(8)) {
    // Masks overflow in every layer of healthy models, and on a GPU each scan here is a wait.
    const bool frequent =
        diagnosis.cause == Cause::mask_overflow || diagnosis.cause == Cause::near_limit;
    if (!frequent || input.device.is_cpu()) operands.exactly(input);
  }
  return docket.open(step, output, std::move(diagnosis));
}

void Judge::note_near_miss(Step& step, const Value& output, double largest, const Limits& format) {
  if (largest <= format.max * near_miss_ || largest >= format.max) return;
  open(step, &output, {.cause = Cause::near_limit, .value = largest, .format = &format})
      .acquit(step, Effect::none, Evidence::statistics);
}

}  // namespace halfwatch::detail
