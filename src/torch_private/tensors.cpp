#include "torch_private/tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/NestedTensorImpl.h>

namespace halfwatch::detail {

at::Tensor over(c10::Storage memory, at::ScalarType dtype, at::IntArrayRef shape,
                at::IntArrayRef strides, int64_t offset) {
  const auto key = c10::computeDispatchKey(dtype, at::kStrided, memory.device());
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(memory), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  return tensor;
}

int64_t bytes_to_end(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype,
                     int64_t offset) {
  return static_cast<int64_t>(
      at::detail::computeStorageNbytes(shape, strides, c10::elementSize(dtype), offset));
}

at::Tensor packed_values(const at::Tensor& tensor) {
  if (tensor.is_nested()) {
    const auto* nested = at::native::get_nested_tensor_impl(tensor);
    // A view of a nested tensor leaves gaps in its buffer.
    const bool whole = nested->get_buffer_size() == static_cast<size_t>(tensor.numel());
    if (whole) return nested->get_unsafe_storage_as_tensor();
    return at::native::get_nested_tensor_impl(tensor.clone(at::MemoryFormat::Contiguous))
        ->get_unsafe_storage_as_tensor();
  }
  if (tensor.is_sparse()) return tensor._values();
  if (tensor.is_sparse_csr()) return tensor.values();
  return tensor._is_zerotensor() ? tensor.new_zeros(tensor.sizes()) : at::Tensor();
}

at::Tensor base_of(const at::Tensor& tensor) {
  return tensor.is_view() ? at::Tensor(tensor._base()) : at::Tensor();
}

References references_to(const at::Tensor& tensor) {
  // A Python object holds one reference to its tensor, and while C++ has any, C++ holds one to it.
  const auto& python = *tensor.unsafeGetTensorImpl()->pyobj_slot();
  const bool wrapped = python.load_pyobj() != nullptr;
  return {wrapped && !python.has_unique_reference(),
          static_cast<int64_t>(tensor.use_count()) - (wrapped ? 2 : 1)};
}

}  // namespace halfwatch::detail
