#include "shadow/replay.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>

#include "naming/host.h"
#include "scan/tensor.h"
#include "trace/keep.h"

namespace halfwatch::detail {
namespace {

c10::IValue widened_option(const c10::IValue& value, const Parameter& parameter,
                           at::ScalarType wide) {
  if (parameter.dtype && value.isInt() && c10::isFloatingType(value.toScalarType())) return wide;
  if (parameter.name == "half_to_float") return false;
  return value;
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

std::vector<at::Tensor> run_in(const Step& step, at::ScalarType dtype) {
  const at::Device device = step.outputs[0].device;
  return step.model().run(
      *step.op,
      wide_arguments(step, dtype, [&](const Value* input, const at::Tensor& given, size_t) {
        const at::ScalarType type = given.is_floating_point() ? dtype : given.scalar_type();
        if (input == nullptr) return at::empty(given.sizes(), at::device(device).dtype(type));
        return intact(step, *input).to(type, /*non_blocking=*/false, /*copy=*/true);
      }));
}

/// The largest error of a finite element, as a share of the largest true value in its row.
double largest_share(const at::Tensor& values, const at::Tensor& truth) {
  const double floor = 2 * flush_limit(limits(Format::fp16)) / kTolerance;
  const at::Tensor peaks = truth.nan_to_num(0, 0, 0).abs_().amax(-1, /*keepdim=*/true).add_(floor);
  const at::Tensor shares = truth.sub(values).abs_().div_(peaks);
  return shares.masked_fill_(~values.isfinite(), 0).nan_to_num_(kWideLimit).max().item<double>();
}

}  // namespace

std::vector<bool> fails_in_fp16(const Step& step, int64_t budget) {
  for (const Value& input : step.inputs) budget -= input.numel * int64_t{sizeof(float)};
  for (const Value& output : step.outputs) budget -= 2 * output.numel * int64_t{sizeof(float)};
  if (budget < 0) return {};
  try {
    const std::vector<at::Tensor> wide = run_in(step, at::kFloat);
    std::vector<bool> fails(step.outputs.size());
    for (const Value& output : step.float_outputs()) {
      if (step.op->is_auxiliary(output.position)) continue;
      const at::Tensor truth = wide.at(output.position).reshape(output.shape);
      const double share = largest_share(intact(step, output).to(at::kFloat), truth);
      if (share <= kTolerance) continue;
      // bf16 has the range and rounds eight times as coarsely. If it does better, range is at
      // fault.
      const auto control = [&] {
        try {
          return largest_share(
              run_in(step, at::kBFloat16).at(output.position).reshape(output.shape), truth);
        } catch (const c10::Error&) {
          return 0.0;
        }
      };
      fails[&output - step.outputs.data()] = share >= kWideLimit || share > 2 * control();
    }
    return fails;
  } catch (const std::exception&) {  // a lost operand, no fp32 kernel, or no room
    return {};
  }
}

std::vector<c10::IValue> wide_arguments(
    const Step& step, at::ScalarType wide,
    c10::function_ref<at::Tensor(const Value*, const at::Tensor&, size_t)> make) {
  std::vector<c10::IValue> args = arguments_with(step, make);
  for (size_t i = 0; i < args.size(); ++i)
    args[i] = widened_option(args[i], step.op->parameters[i], wide);
  return args;
}

std::optional<std::vector<c10::IValue>> widen(const Op& op, Arguments args, at::ScalarType wide,
                                              int64_t budget, Substitute substitute) {
  if (!op.repeatable(args)) return std::nullopt;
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

std::vector<at::Tensor> try_op(const Op& op, const std::optional<std::vector<c10::IValue>>& args) {
  try {
    return args ? op.model->run(op, *args) : std::vector<at::Tensor>();
  } catch (const std::exception& error) {  // no wide kernel: the caller does without
    if (host() != nullptr) host()->raise_again(error);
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
