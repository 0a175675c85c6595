#include "shadow/few_rows.h"

#include <algorithm>
#include <array>

// Their vectors cannot be put in arrays.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "shadow/few_rows.cpp"
#include <hwy/foreach_target.h>  // must precede highway.h
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace halfwatch::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Wide = hn::ScalableTag<double>;
using Vector = hn::Vec<Wide>;
constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(Wide()));

HWY_INLINE Vector widened(const float* from) {
  return hn::PromoteTo(Wide(), hn::LoadU(hn::Rebind<float, Wide>(), from));
}

/// Adds the terms from `k` to `last`, for so many rows and vectors of columns.
template <int64_t kRows, int64_t kVectors>
void add_terms(const FewRows& product, int64_t row, int64_t n, int64_t k, int64_t last) {
  const auto [sums, left, weight, transposed, rows, depth] = product;
  const double* const terms = left.data + row * left.stride;
  const auto place = [&, sums = sums](int64_t i) {
    return sums.data + (row + i / kVectors) * sums.stride + n + i % kVectors * kLanes;
  };
  std::array<Vector, kRows * kVectors> totals;  // NOLINT(*-member-init)
  for (int64_t i = 0; i < kRows * kVectors; ++i) totals[i] = hn::LoadU(Wide(), place(i));
  for (; k < last; ++k) {
    for (int64_t j = 0; j < kVectors; ++j) {
      const Vector factor = widened(weight.data + k * weight.stride + n + j * kLanes);
      for (int64_t i = 0; i < kRows; ++i) {
        Vector& total = totals[i * kVectors + j];
        total = hn::MulAdd(hn::Set(Wide(), terms[i * left.stride + k]), factor, total);
      }
    }
  }
  for (int64_t i = 0; i < kRows * kVectors; ++i) hn::StoreU(totals[i], Wide(), place(i));
}

/// Adds all the terms of so many rows and columns of a transposed weight.
template <int64_t kRows, int64_t kColumns>
void add_dots(const FewRows& product, int64_t row, int64_t n) {
  const auto [sums, left, weight, transposed, rows, depth] = product;
  const double* const terms = left.data + row * left.stride;
  const float* const factors = weight.data + n * weight.stride;
  std::array<Vector, kRows * kColumns> dots;  // NOLINT(*-member-init)
  dots.fill(hn::Zero(Wide()));
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) {
    for (int64_t j = 0; j < kColumns; ++j) {
      const Vector factor = widened(factors + j * weight.stride + k);
      for (int64_t i = 0; i < kRows; ++i) {
        Vector& dot = dots[i * kColumns + j];
        dot = hn::MulAdd(hn::LoadU(Wide(), terms + i * left.stride + k), factor, dot);
      }
    }
  }
  std::array<double, kRows * kColumns> totals;  // NOLINT(*-member-init)
  for (int64_t i = 0; i < kRows * kColumns; ++i)
    totals[i] = hn::GetLane(hn::SumOfLanes(Wide(), dots[i]));
  for (int64_t i = 0; i < kRows; ++i) {
    for (int64_t j = 0; j < kColumns; ++j) {
      double sum = totals[i * kColumns + j];
      for (int64_t rest = k; rest < depth; ++rest)
        sum += terms[i * left.stride + rest] * factors[j * weight.stride + rest];
      sums.data[(row + i) * sums.stride + n + j] += sum;
    }
  }
}

/// Of as many columns from `begin` on as make whole steps. Returns the first that is left.
template <int64_t kAcross>
int64_t add_columns(const FewRows& product, int64_t begin, int64_t end) {
  constexpr int64_t kTerms = 64;  // whose factors stay in the cache for all the rows
  const int64_t step = kAcross * (product.transposed ? 1 : kLanes);
  const int64_t terms = product.transposed ? product.depth : kTerms;
  end -= (end - begin) % step;
  for (int64_t k = 0; k < product.depth; k += terms) {
    const int64_t last = std::min(k + terms, product.depth);
    for (int64_t n = begin; n < end; n += step) {
      for (int64_t row = 0; row < product.rows; row += 2) {
        const bool two = row + 1 < product.rows;
        if (product.transposed) {
          (two ? add_dots<2, kAcross> : add_dots<1, kAcross>)(product, row, n);
        } else {
          (two ? add_terms<2, kAcross> : add_terms<1, kAcross>)(product, row, n, k, last);
        }
      }
    }
  }
  return end;
}

}  // namespace

void add_few_rows(const FewRows& product, int64_t begin, int64_t end) {
  const auto [sums, left, weight, transposed, rows, depth] = product;
  const int64_t rest = add_columns<1>(product, add_columns<4>(product, begin, end), end);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t n = rest; n < end; ++n) {
      double sum = 0;
      for (int64_t k = 0; k < depth; ++k)
        sum += left.data[row * left.stride + k] * weight.data[k * weight.stride + n];
      sums.data[row * sums.stride + n] += sum;
    }
  }
}

}  // namespace halfwatch::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfwatch::detail {

HWY_EXPORT(add_few_rows);

void add_few_rows(const FewRows& product, int64_t begin, int64_t end) {
  HWY_DYNAMIC_DISPATCH(add_few_rows)(product, begin, end);
}

}  // namespace halfwatch::detail
#endif
