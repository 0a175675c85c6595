#include "inputs/arrays.h"

#include <ATen/ops/empty.h>
#include <fmt/format.h>

#include <fstream>

#include "core/files.h"
#include "core/name.h"
#include "inputs/torch_archive.h"

namespace halfwatch::inputs {
namespace {

constexpr size_t kHead = 4096;
constexpr size_t kMostDimensions = 64;

c10::IValue value_of(const NamedTensors& tensors) {
  if (tensors.empty()) throw Error("it holds no tensor");
  c10::impl::GenericDict by_name(c10::StringType::get(), c10::TensorType::get());
  std::vector<c10::IValue> unnamed;
  for (const auto& [name, tensor] : tensors) {
    by_name.insert(name, tensor);
    if (name == fmt::format("arr_{}", unnamed.size())) unnamed.emplace_back(tensor);
  }
  if (unnamed.size() < tensors.size()) return by_name;
  return unnamed.size() == 1 ? unnamed[0] : c10::ivalue::Tuple::create(std::move(unnamed));
}

/// Few ops take the wider unsigned types, in which token ids are often stored.
at::Tensor usable(const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  if (dtype == at::kBool) return tensor.view(at::kByte).ne(0);
  if (dtype == at::kUInt16 || dtype == at::kUInt32) return tensor.to(at::kLong);
  if (dtype != at::kUInt64) return tensor;
  at::Tensor signed_values = tensor.view(at::kLong);
  if (signed_values.lt(0).any().item<bool>()) throw Error("a value in it does not fit int64");
  return signed_values;
}

}  // namespace

int64_t bytes_of(std::span<const int64_t> shape, int64_t item_size) {
  if (shape.size() > kMostDimensions) throw Error("its shape has more than 64 dimensions");
  auto bytes = static_cast<double>(item_size);
  for (const int64_t size : shape) {
    if (size < 0) throw Error("its shape has a negative size");
    bytes *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  if (bytes > detail::kLargestTensorFile) {
    throw Error(fmt::format("its shape is larger than the limit of {} MiB",
                            detail::kLargestTensorFile >> 20));
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : static_cast<int64_t>(bytes);
}

at::Tensor tensor_of(std::string_view bytes, std::span<const int64_t> shape, at::ScalarType dtype) {
  const at::Tensor tensor = at::empty({shape.data(), shape.size()}, dtype);
  std::ranges::copy(bytes, static_cast<char*>(tensor.mutable_data_ptr()));
  return usable(tensor);
}

std::optional<c10::IValue> read_arrays(const std::string& file) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(file, error)) return std::nullopt;
  std::string head(kHead, '\0');
  head.resize(std::ifstream(file, std::ios::binary).read(head.data(), kHead).gcount());
  const bool npy = head.starts_with("\x93NUMPY");
  if (!npy && !is_npz(head) && !detail::is_safetensors(head)) return std::nullopt;
  const std::string bytes = detail::read_file(file, detail::kLargestTensorFile);
  try {
    if (npy) return parse_npy(bytes);
    return value_of(is_npz(head) ? parse_npz(bytes) : parse_safetensors(bytes));
  } catch (const std::bad_alloc&) {
    refuse(file, "there is not enough memory to read it");
  } catch (const std::exception& thrown) {
    refuse(file, detail::first_line(thrown.what()));
  }
}

}  // namespace halfwatch::inputs
