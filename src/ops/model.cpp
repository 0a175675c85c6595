#include "ops/model.h"

#include "core/thresholds.h"

namespace halfwatch::detail {
namespace {

bool is_wide(at::ScalarType dtype) {
  return dtype == at::kBFloat16 || dtype == at::kFloat || dtype == at::kDouble;
}

/// Whether `test` holds for the range of a floating-point input that has a part in the output.
template <class Test>
bool any_input(const OpCall& call, const Test& test) {
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const Operand& input = *call.inputs[i];
    if (input.floating() && feeds(call.op, call.args, input, call.output) && test(call.range(i)))
      return true;
  }
  return false;
}

}  // namespace

std::optional<Range> OpCall::find(size_t position) const {
  std::optional<Range> found;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i]->position != position || !feeds(op, args, *inputs[i], output)) continue;
    found = found ? either(*found, range(i)) : range(i);
  }
  if (found || position >= args.size()) return found;
  const bool by_item = op.is(kForeach) && args[position].isList();
  const auto value =
      number_in(by_item ? args[position].toListRef()[output.position] : args[position]);
  return value ? std::optional(point(*value)) : std::nullopt;
}

Range OpCall::named(std::string_view parameter, double otherwise) const {
  const auto position = op.find(parameter);
  return (position ? find(*position) : std::nullopt).value_or(point(otherwise));
}

const c10::IValue& OpCall::argument(std::string_view parameter) const {
  return op.argument(args, parameter);
}

bool OpCall::errs_only_in(size_t input) const {
  for (size_t i = 0; i < errors.size(); ++i) {
    if ((errors[i].error > 0) != (i == input)) return false;
  }
  return errs();
}

bool is_extreme(double peak) { return peak > kModerate || (peak > 0 && peak < 1 / kModerate); }

Range OpModel::output(const OpCall& call) const {
  return call.errs() ? Range{.error = HUGE_VAL, .small = HUGE_VAL} : Range();
}

Inner OpModel::inner(const OpCall& call) const {
  if (call.output.dtype == at::kDouble || !call.output.floating()) return Inner::fits;
  if (!is_wide(call.output.dtype)) return Inner::may_overflow;
  if (!any_input(call, [](const Range& input) { return is_extreme(input.peak()); }))
    return Inner::fits;
  return any_input(call, [](const Range& input) { return input.peak() > 1; }) ? Inner::may_overflow
                                                                              : Inner::may_flush;
}

Handling OpModel::handling(const Op& op, Arguments /*args*/, size_t /*position*/) const {
  // A backward op reads the masks that its forward op did.
  return {op.is(kBackward) ? Handling::absorbs | Handling::takes_mask : 0U};
}

bool OpModel::mixes(const Op& op) const {
  return op.is(kMixes | kAttention | kNormalizes) ||
         (op.is(kSoftmax | kBackward) && !op.is(kPointwise | kCopies));
}

std::optional<Split> OpModel::split(const OpCall& call, int64_t /*tile*/) const {
  return by_element(call);
}

std::vector<at::Tensor> OpModel::run(const Op& op, Arguments args) const {
  torch::jit::Stack stack = args.vec();
  op.handle.value().callBoxed(stack);
  std::vector<at::Tensor> outputs;
  for_each_output(op, args, stack,
                  [&](const at::Tensor& tensor, size_t /*ordinal*/) { outputs.push_back(tensor); });
  return outputs;
}

Range Kernel::output(const OpCall& call) const {
  if (transfer_ != nullptr) return transfer_(call);
  Range result = OpModel::output(call);
  // With fp32's range, it takes an exponential or extreme operands to reach zero.
  const auto extreme = [](const Range& input) {
    return input.least < 1 / kModerate || input.peak() > kModerate;
  };
  result.cancels = true;
  if (is_wide(call.output.dtype) && !call.op.is(kSoftmax) && !any_input(call, extreme))
    result.least = 1 / (kModerate * kModerate * kModerate);
  return result;
}

}  // namespace halfwatch::detail
