#include "remedy/wide_limits.h"

#include <ATen/TensorOperators.h>

#include "core/summary.h"
#include "core/thresholds.h"
#include "scan/tensor.h"
#include "trace/step.h"

namespace halfwatch::detail {
namespace {

bool touches_fp16(const Call& call) {
  bool found = false;
  const auto look = [&](const at::Tensor& tensor) { found |= tensor.scalar_type() == at::kHalf; };
  for (const c10::IValue& arg : call.args) for_each_tensor(arg, look);
  for (const c10::IValue& result : call.results) for_each_tensor(result, look);
  return found;
}

std::optional<double> number_in(const c10::IValue& value, const Parameter& parameter) {
  if (parameter.number && (value.isDouble() || value.isInt())) return value.toScalar().toDouble();
  if (!value.isTensor() || !parameter.read || parameter.written) return std::nullopt;
  const at::Tensor& tensor = value.toTensor();
  const bool real = tensor.defined() && tensor.numel() == 1 &&
                    (tensor.is_floating_point() || is_wrapped_number(tensor));
  return real && !tensor.is_complex() ? std::optional(tensor.item<double>()) : std::nullopt;
}

/// Only zeros and the lowest value. Any other that has been planned is wide already.
bool is_narrow_mask(const at::Tensor& tensor, double limit) {
  if (!tensor.defined() || !tensor.is_floating_point()) return false;
  const Stats seen = stats(tensor);
  return seen.min == -limit && seen.min_abs == limit && seen.max <= 0;
}

}  // namespace

bool widen_limits(const Call& call, std::vector<c10::IValue>& wide) {
  const Op& op = call.op;
  const bool narrow = touches_fp16(call);
  const double limit = limits(at::kHalf).max;
  const double wide_limit = limits(at::kFloat).max;
  bool has_mask = false;
  for (size_t i = 0; i < wide.size(); ++i) {
    c10::IValue& arg = wide[i];
    const Parameter& parameter = op.parameters[i];
    if (const std::optional<double> number = number_in(arg, parameter)) {
      // Scores may have become fp32 by the time that fp16's lowest value is put on them.
      const double share = std::abs(*number) / limit;
      const bool guard = narrow && op.is(kGuards) && i > 0 && share >= kAtLimit && share <= 1;
      if (!guard && *number != -limit) continue;
      has_mask |= *number < 0;
      const double widened = *number / limit * wide_limit;
      if (!arg.isTensor()) {
        arg = widened;
        continue;
      }
      const at::Tensor old = arg.toTensor();
      const bool wrapped = is_wrapped_number(old);
      arg = old.new_full(old.sizes(), widened, wrapped ? at::kDouble : old.scalar_type());
      if (wrapped) arg.toTensor().unsafeGetTensorImpl()->set_wrapped_number(true);
    } else if (narrow && arg.isTensor() && parameter.read && op.passes_mask(i) &&
               is_narrow_mask(arg.toTensor(), limit)) {
      arg = arg.toTensor().masked_fill(arg.toTensor() == -limit, -wide_limit);
      has_mask = true;
    }
  }
  return has_mask;
}

at::Tensor with_narrow_limit(const at::Tensor& wide, const at::Tensor& output) {
  if (output.scalar_type() != at::kHalf || !wide.is_floating_point() ||
      !(stats(wide).min <= -kWideLimit)) {
    return wide;
  }
  return wide.masked_fill((wide <= -kWideLimit) & wide.isfinite(), -limits(at::kHalf).max);
}

}  // namespace halfwatch::detail
