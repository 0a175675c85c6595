#include "shadow/dense.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/where.h>

#include <cstring>

#include "scan/tensor.h"
#include "shadow/replay.h"

namespace halfwatch::detail {
namespace {

at::Tensor like(const at::Tensor& flat, const at::Tensor& tensor) {
  return flat.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
}

/// An expanded dimension is written once.
void assign(at::Tensor target, at::Tensor source) {
  for (int64_t d = 0; d < target.dim(); ++d) {
    if (target.stride(d) != 0 || target.size(d) == 0) continue;
    target = target.narrow(d, 0, 1);
    source = source.narrow(d, 0, 1);
  }
  target.copy_(source);
}

/// As integers, among which a NaN equals itself.
at::Tensor bits(const at::Tensor& tensor) {
  const size_t bytes = tensor.itemsize();
  return tensor.view(bytes == 1   ? at::kByte
                     : bytes == 2 ? at::kShort
                     : bytes == 4 ? at::kInt
                                  : at::kLong);
}

}  // namespace

Shadow::Shadow(const at::Tensor& tensor, const at::Tensor& values)
    : held_(whole_storage(tensor).clone()) {
  flat_ = covers_storage(tensor)
              ? at::empty(held_.sizes(), values.options())
              : held_.to(values.scalar_type(), /*non_blocking=*/false, /*copy=*/true);
  assign(view(tensor), values);
}

bool Shadow::fits(const at::Tensor& tensor) const {
  return is_plain(tensor) && tensor.scalar_type() == held_.scalar_type() &&
         storage_of(tensor)->nbytes() <= held_.nbytes();
}

at::Tensor Shadow::view(const at::Tensor& tensor) const { return like(flat_, tensor); }

at::Tensor Shadow::values(const at::Tensor& tensor) {
  const at::Tensor held = like(held_, tensor);
  const bool unchanged =
      tensor.numel() == 0 ||
      (tensor.is_cpu() && tensor.is_non_overlapping_and_dense() &&
       std::memcmp(tensor.const_data_ptr(), held.const_data_ptr(), tensor.nbytes()) == 0);
  if (!unchanged) {
    write(tensor,
          at::where(bits(tensor).eq(bits(held)), view(tensor), tensor.to(flat_.scalar_type())));
  }
  return view(tensor);
}

void Shadow::write(const at::Tensor& tensor, const at::Tensor& values) {
  assign(view(tensor), values);
  assign(like(held_, tensor), tensor);
}

}  // namespace halfwatch::detail
