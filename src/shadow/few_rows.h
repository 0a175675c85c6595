#pragma once

// A few rows in fp64 times a block of a weight in fp32. BLAS would first widen and pack the weight,
// which takes several times as long as the products.

#include <cstdint>

namespace halfwatch::detail {

template <class T>
struct Matrix {
  T* data;
  int64_t stride;  // from one run of elements in memory to the next
};

struct FewRows {
  Matrix<double> sums;         // rows by columns
  Matrix<const double> left;   // rows by depth
  Matrix<const float> weight;  // depth by columns, or columns by depth if it is `transposed`
  bool transposed;
  int64_t rows;
  int64_t depth;
};

/// Adds the product to these columns of the sums.
void add_few_rows(const FewRows& product, int64_t begin, int64_t end);

}  // namespace halfwatch::detail
