#pragma once

// Tensors from other libraries' files. The parsers throw Error with the cause, less the file's
// name.

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace halfwatch::inputs {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Unsigned integers of more than a byte, which few ops take, become int64, and long doubles fp64.
at::Tensor parse_npy(std::string_view bytes);
NamedTensors parse_npz(std::string_view bytes);
NamedTensors parse_safetensors(std::string_view bytes);

/// Whether it is a zip archive of .npy files, from its first bytes.
bool is_npz(std::string_view head);

/// A tensor, a dict of them, or for numpy.savez's unnamed arrays a tuple. Absent if the file's
/// content is in none of those formats. Throws Error, naming the file.
std::optional<c10::IValue> read_arrays(const std::string& file);

/// The size in bytes of an array. Throws Error if that is too large to be real.
int64_t bytes_of(std::span<const int64_t> shape, int64_t item_size);
/// A copy of the bytes, which must be as many as the shape needs.
at::Tensor tensor_of(std::string_view bytes, std::span<const int64_t> shape, at::ScalarType dtype);

}  // namespace halfwatch::inputs
