#include "watch/backlog.h"

#include <algorithm>

#include "hook/host.h"

namespace halfwatch::detail {
namespace {

template <class S, class Fn>
void for_each_value(S& step, const Fn& fn) {
  for (auto& input : step.inputs) fn(input);
  for (auto& output : step.outputs) fn(output);
}

int64_t bytes_behind(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = storage_of(tensor);
  return static_cast<int64_t>(storage != nullptr &&
                                      !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides()
                                  ? storage->nbytes()
                                  : 0);
}

}  // namespace

bool Backlog::ready(const Step& step) {
  bool all = true;
  for_each_value(step, [&](const Value& value) { all &= value.ticket.ready(); });
  return all;
}

void Backlog::redeem(Step& step) {
  for_each_value(step, [](Value& value) { value.ticket.redeem(); });
}

void Backlog::push(Step&& waiting) {
  Step& step = steps_.emplace_back(std::move(waiting));
  if (step.frame != nullptr) step.source = locate(*std::exchange(step.frame, nullptr));
  step.kept_args = step.args.vec();
  step.args = step.kept_args;
  step.results = {};
  for_each_value(step, [](Value& value) {
    if (value.tensor.defined() && !value.tensor.is_inference())
      value.version = value.tensor._version();
  });
  const auto hold = [&](const at::Tensor& tensor) { step.bytes_held += bytes_behind(tensor); };
  for (const c10::IValue& arg : step.args) for_each_tensor(arg, hold);
  for (const c10::IValue& arg : step.before_write) for_each_tensor(arg, hold);
  for (const Value& input : step.inputs) {
    if (input.saved.defined()) hold(input.saved);
  }
  for (const Value& output : step.outputs) {
    if (output.tensor.defined()) hold(output.tensor);
  }
  if (step.widened) hold(step.planned);
  held_ += step.bytes_held;
  while (held_ > budget_) let_go(steps_[first_holding_++]);
}

void Backlog::let_go(Step& step) {
  for_each_value(step, [](Value& value) {
    value.saved.reset();
    const at::Tensor tensor = std::exchange(value.tensor, {});
    if (tensor.defined()) value.strides.assign(tensor.strides().begin(), tensor.strides().end());
  });
  for (c10::IValue& arg : step.kept_args) {
    const bool number =
        arg.isTensor() && arg.toTensor().defined() && bytes_behind(arg.toTensor()) <= 8;
    if ((arg.isTensor() && !number) || arg.isList()) arg = c10::IValue();
  }
  step.before_write.clear();
  step.planned.reset();
  step.args_whole = false;
  held_ -= std::exchange(step.bytes_held, 0);
}

Step Backlog::pop() {
  Step step = std::move(steps_.front());
  steps_.pop_front();
  held_ -= step.bytes_held;
  if (first_holding_ > 0) --first_holding_;
  return step;
}

}  // namespace halfwatch::detail
