#include "scan/tensor.h"

#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include "torch_private/no_hook.h"
#include "torch_private/tensors.h"

namespace halfwatch::detail {
namespace {

using Key = c10::DispatchKey;

constexpr c10::DispatchKeySet kLazyKeys({Key::Conjugate, Key::Negative, Key::ZeroTensor});

at::Tensor stored_values(const at::Tensor& tensor) {
  const NoHookGuard no_hook;
  if (at::Tensor values = packed_values(tensor); values.defined()) return values;
  if (tensor.is_mkldnn()) return tensor.to_dense();
  if (!has_only(tensor, plain_keys() | kLazyKeys)) return {};
  return tensor.resolve_conj().resolve_neg();
}

}  // namespace

const Limits& limits(at::ScalarType dtype) {
  const auto format = format_of(dtype);
  if (!format) throw Error(fmt::format("{} is not a floating-point format", dtype_name(dtype)));
  return limits(*format);
}

std::string dtype_name(at::ScalarType dtype) {
  const auto format = format_of(dtype);
  return std::string(format ? limits(*format).name : c10::toString(dtype));
}

bool has_no_values(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return tensor.is_meta() || (storage && storage.device_type() == at::kMeta);
}

bool is_wrapper(const at::Tensor& tensor) {
  if (!tensor.key_set().has(Key::Python) || (has_no_values(tensor) && !tensor.is_meta()))
    return false;
  const c10::Storage& storage = tensor.unsafeGetTensorImpl()->unsafe_storage();
  return !storage || address_of(*storage.unsafeGetStorageImpl()) == nullptr;
}

Readable readable(const at::Tensor& tensor) {
  const bool known = format_of(tensor.scalar_type()).has_value();
  if (known && is_plain(tensor) && tensor.is_cpu()) return {tensor};
  if (tensor.is_quantized()) return {{}, "a quantized tensor"};
  if (!known) return {{}, "a dtype that is not a known number format"};
  if (has_no_values(tensor)) return {{}, "a meta or fake tensor"};
  if (tensor.key_set().has(Key::Python) && !is_wrapper(tensor) && tensor.has_storage()) {
    return readable(over(tensor.storage(), tensor.scalar_type(), tensor.sizes(), tensor.strides(),
                         tensor.storage_offset()));
  }
  constexpr c10::DispatchKeySet wrappers({Key::Python, Key::Functionalize, Key::FuncTorchBatched,
                                          Key::FuncTorchGradWrapper, Key::Batched});
  const char* const wrapper = "a wrapper tensor";
  if (tensor.key_set().has_any(wrappers)) return {{}, wrapper};
  const char* const elsewhere =
      tensor.is_cpu() ? nullptr : backend::why_not(tensor.device().type());
  if (elsewhere != nullptr) return {{}, elsewhere};
  if (is_plain(tensor)) return {tensor};
  if (!tensor.is_cpu() && backend::capturing(tensor.device())) return {{}, backend::kCaptured};
  at::Tensor values = stored_values(tensor);
  if (!values.defined() || !is_plain(values)) return {{}, wrapper};
  return {std::move(values)};
}

View view_of(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const at::ScalarType dtype = tensor.scalar_type();
  const int64_t parts = c10::isComplexType(dtype) ? 2 : 1;
  View view;  // NOLINT(*-member-init): the unused dimensions are left alone
  view.format = format_of(dtype).value();
  if (impl.is_contiguous()) {
    set_contiguous(view, impl.numel() * parts);
  } else {
    at::DimVector sizes(impl.sizes().begin(), impl.sizes().end());
    at::DimVector strides(impl.strides().begin(), impl.strides().end());
    for (int64_t& stride : strides) stride *= parts;
    sizes.push_back(parts);
    strides.push_back(1);
    set_layout(view, sizes, strides);
  }
  const int64_t end = (impl.storage_offset() * parts + extent(view)) * encoding(view.format).bytes;
  const c10::Storage& storage = impl.unsafe_storage();
  if (view.count > 0 && (static_cast<size_t>(end) > storage.nbytes() || !storage.data())) {
    throw Error("the tensor's storage has been freed or shrunk");
  }
  view.data = view.count > 0 ? impl.data() : nullptr;
  return view;
}

at::Tensor wrap(const Buffer& buffer) {
  limits(buffer.dtype);
  if (buffer.count < 0) throw Error(fmt::format("the buffer's count is {}", buffer.count));
  if (buffer.count > 0 && buffer.data == nullptr) throw Error("the buffer's data is null");
  const size_t alignment = encoding(format_of(buffer.dtype).value()).bytes;
  if (reinterpret_cast<uintptr_t>(buffer.data) % alignment != 0) {
    throw Error(fmt::format("the buffer's data is not aligned to {} bytes", alignment));
  }
  if (buffer.device >= 0) backend::require_device(buffer.device);
  const at::Device device =
      buffer.device < 0 ? at::Device(at::kCPU)
                        : at::Device(backend::kType, static_cast<c10::DeviceIndex>(buffer.device));
  const NoHookGuard no_hook;
  return at::for_blob(const_cast<void*>(buffer.data), {buffer.count})  // only ever read
      .options(at::TensorOptions(buffer.dtype).device(device))
      .target_device(device)
      .make_tensor();
}

}  // namespace halfwatch::detail
