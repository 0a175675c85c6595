#include "watch/weight_sample.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>

#include "core/thresholds.h"
#include "naming/host.h"
#include "scan/tensor.h"
#include "torch_private/no_hook.h"
#include "torch_private/tensors.h"

namespace halfwatch::detail {
namespace {

/// This rank's part of it, if that fills a stretch of plain memory.
at::Tensor dense_part(const at::Tensor& tensor) {
  const Tensors parts = tensor.defined() ? plain_parts(tensor) : Tensors();
  if (parts.size() != 1) return {};
  const at::Tensor& part = parts[0];
  const bool dense =
      is_plain(part) && part.is_non_overlapping_and_dense() &&
      (part.storage_offset() + part.numel()) * part.itemsize() <= part.storage().nbytes();
  return dense ? part : at::Tensor();
}

}  // namespace

WeightSample::WeightSample(const Tensors& weights) {
  const NoHookGuard no_hook;
  at::Tensor like;
  int64_t total = 0;
  for (const at::Tensor& weight : weights) {
    const at::ScalarType dtype = weight.scalar_type();
    const at::Tensor part =
        dtype == at::kHalf || dtype == at::kBFloat16 ? dense_part(weight) : at::Tensor();
    if (!part.defined() || part.scalar_type() != dtype) continue;
    if (!like.defined()) like = part;
    if (dtype != like.scalar_type() || part.device() != like.device()) continue;
    parts_.push_back({weight, 0, part.numel()});
    total += part.numel();
  }
  stride_ = total / kSampledWeights / 2 * 2 + 1;  // an even one would keep to a few columns
  int64_t next = 0;
  for (Part& part : parts_) {
    const int64_t size = part.count;
    part.first = next;
    part.count = (size - next + stride_ - 1) / stride_;
    next += part.count * stride_ - size;
  }
  std::erase_if(parts_, [](const Part& part) { return part.count == 0; });
  if (!parts_.empty()) before_ = gather(/*gradients=*/false);
}

at::Tensor WeightSample::elements(const Part& part, const at::Tensor& tensor) const {
  const at::Tensor weight = dense_part(part.weight);
  const at::Tensor values = dense_part(tensor);
  if (!weight.defined() || !values.defined() || values.sizes() != weight.sizes() ||
      values.strides() != weight.strides())
    return {};
  return over(values.storage(), values.scalar_type(), {part.count}, {stride_},
              values.storage_offset() + part.first);
}

at::Tensor WeightSample::gather(bool gradients) const {
  Tensors all;
  for (const Part& part : parts_) {
    at::Tensor some = elements(part, gradients ? part.weight.grad() : part.weight);
    all.push_back(some.defined() ? std::move(some) : at::zeros({part.count}, before_.options()));
  }
  return at::cat(all);
}

std::optional<Updates> WeightSample::updates() const {
  if (parts_.empty()) return std::nullopt;
  const NoHookGuard no_hook;
  const at::Tensor gradients = gather(/*gradients=*/true).to(before_.scalar_type());
  const at::Tensor pushed = gradients.abs().gt(0);
  const auto count = pushed.sum().item<double>();
  if (count < kFewestUpdates) return std::nullopt;
  const auto share = [&](const at::Tensor& which) {
    return which.logical_and(pushed).sum().item<double>() / count;
  };
  return Updates{&limits(before_.scalar_type()), share(gather(/*gradients=*/false).eq(before_)),
                 share(gradients.mul(gradients).eq(0))};
}

}  // namespace halfwatch::detail
