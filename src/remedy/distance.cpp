#include "remedy/distance.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/view_as_real.h>

#include "core/summary.h"

namespace halfwatch::detail {

at::Tensor as_doubles(const at::Tensor& tensor) {
  return (tensor.is_complex() ? at::view_as_real(tensor.to(at::kComplexDouble).resolve_conj())
                              : tensor)
      .to(at::kDouble);
}

void Distance::add(const at::Tensor& got, const at::Tensor& want) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (got.sizes() != want.sizes()) squares = largest = kInfinity;
  if (got.sizes() != want.sizes() || got.numel() == 0) return;
  const at::Tensor a = as_doubles(got);
  at::Tensor b = as_doubles(want);
  at::Tensor gap = a - b;
  if (!std::isfinite(gap.sum().item<double>())) {
    gap = gap.nan_to_num(kInfinity, kInfinity, kInfinity)
              .masked_fill((a == b) | (a.isnan() & b.isnan()), 0);
    b = b.nan_to_num(0.0, 0.0, 0.0);
  }
  const auto measure = [](const at::Tensor& values, double& sum, double& most) {
    const at::Tensor flat = values.reshape(-1);
    sum += flat.dot(flat).item<double>();
    most = std::max(most, peak(stats(flat)));
    if (std::isinf(sum)) most = sum;
  };
  measure(gap, squares, largest);
  measure(b, want_squares, want_largest);
}

double furthest(std::span<const at::Tensor> got, std::span<const at::Tensor> want,
                double (Distance::*measure)() const) {
  if (got.size() != want.size()) return std::numeric_limits<double>::infinity();
  double most = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    Distance distance;
    distance.add(got[i], want[i]);
    most = std::max(most, (distance.*measure)());
  }
  return most;
}

}  // namespace halfwatch::detail
