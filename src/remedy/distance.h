#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>

namespace halfwatch::detail {

/// How far `got` is from `want`. Equal infinities and NaN in both count as no distance.
struct Distance {
  double squares = 0;  // of the differences
  double want_squares = 0;
  double largest = 0;  // difference
  double want_largest = 0;

  void add(const at::Tensor& got, const at::Tensor& want);
  [[nodiscard]] double relative() const {
    return squares == 0 ? 0 : std::sqrt(squares / want_squares);
  }
  [[nodiscard]] double relative_largest() const {
    return largest == 0 ? 0 : largest / want_largest;
  }
};

}  // namespace halfwatch::detail
