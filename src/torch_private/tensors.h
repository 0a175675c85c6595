#pragma once

// The insides of tensors and storages.

#include <ATen/core/Tensor.h>

namespace halfwatch::detail {

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

/// A plain tensor over that memory, made without the dispatcher.
at::Tensor over(c10::Storage memory, at::ScalarType dtype, at::IntArrayRef shape,
                at::IntArrayRef strides, int64_t offset);

/// How many bytes a storage needs to hold that view.
int64_t bytes_to_end(at::IntArrayRef shape, at::IntArrayRef strides, at::ScalarType dtype,
                     int64_t offset);

/// Where its memory lies. Unlike data(), this neither throws nor copies on write.
inline const void* address_of(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks().get();
}

/// Only to compare: it may be dead.
inline const c10::StorageImpl* identity_of(const WeakStorage& storage) {
  return storage._unsafe_get_target();
}

/// The values of a strided nested, sparse or lazily zero tensor; undefined for any other.
at::Tensor packed_values(const at::Tensor& tensor);

/// The tensor that a view keeps alive; undefined if it keeps none.
at::Tensor base_of(const at::Tensor& tensor);

/// Who holds a tensor, apart from the handle that is passed.
struct References {
  bool from_python;
  int64_t from_cpp;
};
References references_to(const at::Tensor& tensor);

}  // namespace halfwatch::detail
