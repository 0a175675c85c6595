#include "watch/backlog.h"

#include <algorithm>

namespace halfwatch::detail {

bool Backlog::ready(const Step& step) {
  const auto arrived = [](const Value& value) { return value.ticket.ready(); };
  return std::ranges::all_of(step.inputs, arrived) && std::ranges::all_of(step.outputs, arrived);
}

void Backlog::redeem(Step& step) {
  for (Value& input : step.inputs) input.ticket.redeem();
  for (Value& output : step.outputs) output.ticket.redeem();
}

std::shared_ptr<Step> Backlog::pop() {
  std::shared_ptr<Step> step = std::move(steps_.front());
  steps_.pop_front();
  return step;
}

}  // namespace halfwatch::detail
