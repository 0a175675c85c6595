// Handing steps to the judge in the order of their ops, at once or as their statistics arrive.

#include "core/quiet.h"
#include "scan/backend.h"
#include "watch/scatter.h"
#include "watch/session.h"

namespace halfwatch::detail {

void Session::submit(StepPtr step) {
  if (backlog_.empty() && (options.synchronous || Backlog::ready(*step))) return conclude(*step);
  copy_lent_memory(*step);
  backlog_.push(std::move(step));
  catch_up();
}

void Session::catch_up(int64_t room) {
  storages_.most_young = std::max(storages_.most_young, backlog_.size() + 4);
  const auto due = [&] { return backlog_.due(room); };
  if (due() && !(gpu_ && backend::capturing(*gpu_))) judge_while(due);
}

void Session::judge_all() {
  if (backlog_.empty()) return;
  if (gpu_ && backend::capturing(*gpu_)) throw Error(backend::kCaptured);
  judge_while([] { return true; });
}

void Session::judge_while(c10::function_ref<bool()> due) {
  scanner.reading([&] {
    const Quiet quiet;
    while (!backlog_.empty() && due()) {
      if (!conclude_if_routine()) conclude(*backlog_.pop());
    }
  });
}

/// A failure here is the step's alone.
void Session::conclude(Step& step) {
  try {
    Backlog::redeem(step);
  } catch (const std::exception& error) {
    scans_lost_ = true;
    return ledger.unobserved(step.op->name, first_line(error.what()));
  }
  try {
    if (step.scattered) resolve_scatter(step, scanner, options.replay_bytes);
    if (step.recorded) {
      step.inputs.push_back(step.outputs[0]);
    } else if (analysis_ != nullptr && !step.op->is(kReleases)) {
      analysis_->after(step);
    }
    judge.judge(step);
  } catch (const std::exception& error) {
    ledger.unobserved(step.op->name, first_line(error.what()));
  }
  if (step.index != 0 && !step.float_outputs().empty()) ledger.record(step);
}

}  // namespace halfwatch::detail
