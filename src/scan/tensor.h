#pragma once

// From tensors to the views that scanners take.

#include <ATen/core/Tensor.h>
#include <halfwatch/stats.h>

#include <optional>
#include <string>

#include "scan/backend.h"
#include "scan/view.h"

namespace halfwatch::detail {

/// The format of a floating-point dtype, or of a complex dtype's parts.
inline std::optional<Format> format_of(at::ScalarType dtype) {
  switch (dtype) {
#define HALFWATCH_CASE(format, name, scalar_type, ...) \
  case at::ScalarType::scalar_type:                    \
    return Format::format;
    HALFWATCH_DTYPES(HALFWATCH_CASE)
#undef HALFWATCH_CASE
    default:
      if (c10::isComplexType(dtype)) return format_of(c10::toRealValueType(dtype));
      return std::nullopt;
  }
}

/// Throws Error unless the dtype has a format.
const Limits& limits(at::ScalarType dtype);

/// "fp16" and so on for the formats, else LibTorch's name.
std::string dtype_name(at::ScalarType dtype);

/// Integers and booleans cannot overflow into Inf, and are not watched.
inline bool is_exact(const at::Tensor& tensor) {
  return c10::isIntegralType(tensor.scalar_type(), /*includeBool=*/true);
}

// A list of what is known to be plain, so that a wrapper added to LibTorch later is never read.
inline constexpr c10::DispatchKeySet kPlainCpuKeys({c10::DispatchKey::CPU,
                                                    c10::DispatchKey::AutogradCPU,
                                                    c10::DispatchKey::ADInplaceOrView,
                                                    c10::DispatchKey::AutocastCPU});

inline c10::DispatchKeySet plain_keys() { return kPlainCpuKeys | backend::kKeys; }

inline bool has_only(const at::Tensor& tensor, c10::DispatchKeySet keys) {
  return (tensor.key_set().raw_repr() & ~keys.raw_repr()) == 0;
}

/// Strided CPU or GPU memory that means what it says: no wrapper, no lazy sign.
inline bool is_plain(const at::Tensor& tensor) {
  return has_only(tensor, plain_keys()) && tensor.unsafeGetTensorImpl()->unsafe_storage();
}

/// Whether a plain tensor views each element of its storage once.
inline bool covers_storage(const at::Tensor& tensor) {
  return static_cast<size_t>(tensor.numel()) * tensor.itemsize() ==
             tensor.unsafeGetTensorImpl()->unsafe_storage().nbytes() &&
         tensor.storage_offset() == 0 &&
         (tensor.is_contiguous() || tensor.is_non_overlapping_and_dense());
}

/// A meta or fake tensor.
bool has_no_values(const at::Tensor& tensor);

/// A Python subclass that has no memory of its own, and keeps its values in other tensors.
bool is_wrapper(const at::Tensor& tensor);

/// A plain tensor that holds the values of `tensor`, or else why there is none.
struct Readable {
  at::Tensor tensor;
  const char* why_not = nullptr;
};
Readable readable(const at::Tensor& tensor);

/// Of a readable tensor. Throws Error if it reaches past its storage.
View view_of(const at::Tensor& tensor);

/// A tensor over the caller's memory. Throws Error for a bad buffer.
at::Tensor wrap(const Buffer& buffer);

}  // namespace halfwatch::detail
