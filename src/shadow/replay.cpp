#include "shadow/replay.h"

#include <ATen/ops/empty.h>
#include <halfwatch/error.h>

#include "scan/tensor.h"
#include "shadow/attention.h"

namespace halfwatch::detail {
namespace {

/// Attention and recurrent ops are marked random for the sake of a dropout that is mostly off.
bool dropout_is_off(const Op& op, Arguments args) {
  for (size_t i = 0; i < args.size(); ++i) {
    const std::string& name = op.parameters[i].name;
    if (name.starts_with("dropout") && args[i].isDouble() && args[i].toDouble() == 0) return true;
    if (name.starts_with("train") && args[i].isBool() && !args[i].toBool()) return true;
  }
  return false;
}

c10::IValue widened_option(const c10::IValue& value, const Parameter& parameter,
                           at::ScalarType wide) {
  if (parameter.dtype && value.isInt() && c10::isFloatingType(value.toScalarType())) return wide;
  if (parameter.name == "half_to_float") return false;
  return value;
}

/// What `_scaled_mm` computes. Its own kernels take only fp8.
at::Tensor scaled_product(Arguments args) {
  const auto scaled = [&](size_t operand) {
    const at::Tensor& matrix = args[operand].toTensor();
    const at::Tensor& scale = args[operand + 2].toTensor();
    const bool by_line = scale.dim() == 2 && scale.size(operand == 0 ? 1 : 0) == 1;
    if (scale.numel() != 1 && !by_line) throw Error("scales by block have no counterpart");
    return matrix.mul(scale);
  };
  if (args[5].isTensor()) throw Error("a scaled result has no counterpart");
  const at::Tensor product = scaled(0).mm(scaled(1));
  return args[4].isTensor() ? product.add(args[4].toTensor()) : product;
}

struct Widener {
  at::ScalarType wide;
  int64_t budget;
  Substitute substitute;
  bool failed = false;

  c10::IValue tensor(const at::Tensor& operand, const Parameter& parameter) {
    if (!operand.defined() || is_wrapped_number(operand) || failed) return operand;
    failed = !is_plain(operand) || operand.is_complex();
    if (failed) return {};
    if (is_exact(operand)) return parameter.written ? operand.clone() : operand;
    budget -= operand.numel() * static_cast<int64_t>(c10::elementSize(wide));
    failed = budget < 0;
    if (failed) return {};
    if (!parameter.read) return at::empty(operand.sizes(), operand.options().dtype(wide));
    const at::Tensor values = substitute(operand);
    failed = !values.defined();
    // Always a copy: batch_norm updates its statistics although its schema does not say so.
    return failed ? c10::IValue() : values.to(wide, /*non_blocking=*/false, /*copy=*/true);
  }

  c10::IValue argument(const c10::IValue& value, const Parameter& parameter) {
    if (value.isTensor()) return tensor(value.toTensor(), parameter);
    if (value.isList()) {
      c10::impl::GenericList list = value.toList().copy();
      for (size_t i = 0; i < list.size() && !failed; ++i) {
        const c10::IValue& item = list.get(i);
        if (item.isTensor()) list.set(i, tensor(item.toTensor(), parameter));
      }
      return list;
    }
    return widened_option(value, parameter, wide);
  }
};

}  // namespace

std::vector<c10::IValue> wide_arguments(
    const Step& step, at::ScalarType wide,
    c10::function_ref<at::Tensor(const Value*, const at::Tensor&, size_t)> make) {
  std::vector<c10::IValue> args = arguments_with(step, make);
  for (size_t i = 0; i < args.size(); ++i)
    args[i] = widened_option(args[i], step.op->parameters[i], wide);
  return args;
}

bool repeatable(const Op& op, Arguments args) {
  if (!op.handle || op.is(kCustom | kCollective | kUnrepeatable | kAllocates | kMetadata))
    return false;
  return !op.is(kRandom) || dropout_is_off(op, args);
}

std::optional<std::vector<c10::IValue>> widen(const Op& op, Arguments args, at::ScalarType wide,
                                              int64_t budget, Substitute substitute) {
  if (!repeatable(op, args)) return std::nullopt;
  Widener widener{wide, budget, substitute};
  std::vector<c10::IValue> widened;
  try {
    for (size_t i = 0; i < args.size(); ++i)
      widened.push_back(widener.argument(args[i], op.parameters[i]));
  } catch (const c10::Error&) {  // out of memory, or a dtype that cannot be converted
    return std::nullopt;
  }
  if (widener.failed) return std::nullopt;
  return widened;
}

std::vector<at::Tensor> call_op(const Op& op, const std::vector<c10::IValue>& args) {
  if (op.is(kPadsStatistics) && !op.is(kUnrepeatable)) return attend(op, args);
  if (op.is(kTakesFp8) && args[0].toTensor().element_size() > 1) return {scaled_product(args)};
  torch::jit::Stack stack = args;
  op.handle.value().callBoxed(stack);
  std::vector<at::Tensor> outputs;
  for_each_output(op, args, stack,
                  [&](const at::Tensor& tensor, size_t /*ordinal*/) { outputs.push_back(tensor); });
  return outputs;
}

std::vector<at::Tensor> try_op(const Op& op, const std::optional<std::vector<c10::IValue>>& args) {
  try {
    return args ? call_op(op, *args) : std::vector<at::Tensor>();
  } catch (const std::exception&) {  // no wide kernel: the caller does without
    return {};
  }
}

at::Tensor whole_storage(const at::Tensor& tensor) {
  const auto count = static_cast<int64_t>(storage_of(tensor)->nbytes() / tensor.itemsize());
  return tensor.as_strided({count}, {1}, 0);
}

at::Tensor counterpart(const std::vector<at::Tensor>& wide, const Value& output) {
  if (output.position >= wide.size()) return {};
  const at::Tensor& tensor = wide[output.position];
  const bool fits = (tensor.is_floating_point() || is_exact(tensor)) && is_plain(tensor) &&
                    tensor.sizes().equals(output.shape);
  return !fits ? at::Tensor() : output.floating() ? tensor.to(at::kDouble) : tensor;
}

}  // namespace halfwatch::detail
