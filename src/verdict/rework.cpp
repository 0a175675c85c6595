#include "verdict/rework.h"

#include <unordered_set>

#include "torch_private/no_hook.h"
#include "verdict/survey.h"

namespace halfwatch::detail {
namespace {

enum class IfDense : uint8_t { leave, measure, mark };

void work_out(ShadowTaint& taint, IfDense if_dense, int64_t one_in = kDenseShare) {
  // What is wrong has its trails already, and only its true values can still be lost.
  const bool wrong = taint.harm > Harm::none;
  if (taint.complete || taint.marks || !taint.deferred || (wrong && !taint.measured)) return;
  const NoHookGuard no_hook;
  std::optional<Parts> suspects;
  try {
    if (!wrong && !is_dense(taint, suspects, one_in)) {
      const Bound bound = taint.bound;
      taint.replay_all(nullptr, suspects);
      if (taint.complete) return;
      taint.bound = bound;
    }
  } catch (const NoReplay& failure) {
    if (failure.why == Obstacle::interrupted) return;
  }
  if (if_dense == IfDense::leave) return;
  try {
    std::optional<Survey> found = survey(taint, suspects, if_dense == IfDense::mark);
    if (!found) return;
    if (found->all && found->most == Harm::none && !wrong) return taint.adopt(*found->all, nullptr);
    taint.bound = {std::min(taint.bound.error, found->bound.error),
                   std::min(taint.bound.small, found->bound.small)};
    leave_marks(taint, *found);
  } catch (const NoReplay&) {
    return;  // the bound still holds
  }
}

void work_out_overdue(ShadowTaint& taint, std::unordered_set<const ShadowTaint*>& seen) {
  if (taint.complete || taint.marks || !taint.deferred || !seen.insert(&taint).second) return;
  for (const auto& operand : taint.deferred->operands) {
    if (operand) work_out_overdue(*operand, seen);
  }
  if (!is_overdue(taint)) return;
  const IfDense if_dense = taint.is_costly_gradient() ? IfDense::mark : IfDense::measure;
  taint.deferred->overdue_once = true;
  work_out(taint, if_dense);
  if (taint.complete) taint.deferred.reset();
}

}  // namespace

bool work_out_sparse_operands(ShadowTaint& taint) {
  bool any = false;
  for (const auto& operand : taint.deferred->operands) {
    if (!operand || operand->complete || !operand->deferred ||
        std::exchange(operand->deferred->sparse_once, true))
      continue;
    const Step& step = *operand->deferred->step;
    const Value& output = step.outputs[operand->deferred->output];
    const bool reduces = step.inputs.size() == 1 && output.numel * kDeepSum <= step.inputs[0].numel;
    if (on_gpu(output)) continue;
    if (reduces) {
      work_out(*operand, IfDense::measure);
    } else if (step.op->maps_elements() || step.op->is(kMoves)) {
      any |= work_out_sparse_operands(*operand);
      // Patches serve all of its readers, and a dense replay only one.
      work_out(*operand, IfDense::leave, kDenseShare / 3);
    }
    if (operand->complete) operand->deferred.reset();
    any |= operand->complete;
  }
  return any;
}

void work_out_for_good(ShadowTaint& taint) {
  if (!taint.deferred) return;
  const Step& step = *taint.deferred->step;
  // Only a backward pass makes more of a fresh flush than its bound can settle.
  const bool marks =
      step.backward || step.differentiated || taint.is_loose() || taint.harm > Harm::none;
  work_out(taint, marks ? IfDense::mark : IfDense::leave);
}

bool is_overdue(const ShadowTaint& taint) {
  if (!taint.deferred) return false;
  const ShadowTaint::DeferredReplay& how = *taint.deferred;
  const int64_t elements = how.step->outputs[how.output].numel;
  if (taint.is_costly_gradient() && how.reworked >= 2 * elements) return true;
  return taint.is_loose() && how.reworked >= elements &&
         how.found_off * kDenseShare <= how.reworked;
}

void work_out_overdue(ShadowTaint& taint) {
  std::unordered_set<const ShadowTaint*> seen;
  work_out_overdue(taint, seen);
}

}  // namespace halfwatch::detail
