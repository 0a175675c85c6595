#pragma once

// Reading single elements of tensors, which are on the host unless a function says otherwise.

#include <span>

#include "shadow/layout.h"

namespace halfwatch::detail {

/// Magnitudes from `least` to `most`. NaN counts as infinite.
struct Magnitudes {
  static constexpr double kInfinity = std::numeric_limits<double>::infinity();

  static Magnitudes up_to(double most) { return {0, most}; }
  static Magnitudes from(double least) { return {least, kInfinity}; }

  double least;
  double most;
};

/// A product with this has, as the bits of its top byte, eight bytes that are each 0 or 1.
inline constexpr int64_t kPacksBytes = 0x0102040810204080;

/// Of a contiguous fp64 tensor.
inline std::span<double> elements_of(const at::Tensor& tensor) {
  return {tensor.mutable_data_ptr<double>(), static_cast<size_t>(tensor.numel())};
}

/// The tensor, or a copy from its GPU. Undefined if it is, or if the GPU has failed.
at::Tensor on_host(const at::Tensor& tensor);

/// Adds the parts in which the tensor has such an element.
void find(const at::Tensor& tensor, const Cut& cut, Magnitudes wanted, Parts& parts);

/// The elements at these offsets of the tensor's storage, on any device.
void gather(const at::Tensor& tensor, std::span<const int64_t> offsets, double* values);

/// The largest finite magnitude in the row, along the last dimension, that starts at that offset,
/// on any device.
double row_peak(const at::Tensor& tensor, int64_t offset);

/// The largest and the least magnitude in each row, in fp64 on the tensor's device.
struct RowSizes {
  at::Tensor most;
  at::Tensor least;
};
RowSizes row_sizes(const at::Tensor& tensor);

/// Whether every row holds a magnitude of at least `least`. The tensor may be on a GPU: false
/// if that has failed.
bool every_row_reaches(const at::Tensor& tensor, double least);

/// The largest magnitude in each row, on the tensor's device.
at::Tensor row_peaks(const at::Tensor& tensor);

/// How many rows hold none of at least `least`, unless a GPU has failed. There must be a dimension.
std::optional<int64_t> count_rows_below(const at::Tensor& tensor, double least);

/// No magnitude in those rows is larger than this. It is 0 if there are none.
double largest_in_rows_below(const at::Tensor& tensor, double least);

}  // namespace halfwatch::detail
