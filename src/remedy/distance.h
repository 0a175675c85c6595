#pragma once

#include <ATen/core/Tensor.h>

#include <cmath>
#include <span>

namespace halfwatch::detail {

/// A complex element becomes two.
at::Tensor as_doubles(const at::Tensor& tensor);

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

/// The relative distance of the tensor that is furthest off; Inf if their numbers differ.
double furthest(std::span<const at::Tensor> got, std::span<const at::Tensor> want,
                double (Distance::*measure)() const = &Distance::relative);

}  // namespace halfwatch::detail
