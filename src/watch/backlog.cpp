#include "watch/backlog.h"

#include <algorithm>

namespace halfwatch::detail {

bool Backlog::ready(const Step& step) {
  const auto arrived = [](const Value& value) { return value.ticket.ready(); };
  return std::ranges::all_of(step.outputs, arrived) && std::ranges::all_of(step.inputs, arrived) && step.done.ready() && step.rows.ready();
}

void Backlog::redeem(Step& step) {
  for (Value& input : step.inputs) input.ticket.redeem();
  for (Value& output : step.outputs) output.ticket.redeem();
  step.done.redeem();
  step.rows.redeem();
}

void Backlog::push(StepPtr step) {
  keep(step, budget_, /*hold_outputs=*/true);
  step->waiting = true;
  steps_.push_back(std::move(step));
}

StepPtr Backlog::pop() {
  StepPtr step = std::move(steps_.front());
  steps_.pop_front();
  step->waiting = false;
  return step;
}

}  // namespace halfwatch::detail
