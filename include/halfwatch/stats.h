#pragma once

#include <halfwatch/error.h>

#include <cstdint>
#include <limits>

namespace at {
class Tensor;
}
namespace c10 {
enum class ScalarType : int8_t;
}

namespace halfwatch {

/// What one pass over a tensor finds. A range is NaN when no element qualifies for it.
struct Stats {
  int64_t numel = 0;                                      ///< How many elements were scanned.
  int64_t nan = 0;                                        ///< How many of them are NaN.
  int64_t pos_inf = 0;                                    ///< How many are +Inf.
  int64_t neg_inf = 0;                                    ///< How many are -Inf.
  int64_t zeros = 0;                                      ///< How many are zero, of either sign.
  double min = std::numeric_limits<double>::quiet_NaN();  ///< The least finite value.
  double max = std::numeric_limits<double>::quiet_NaN();  ///< The largest finite value.
  double min_abs = std::numeric_limits<double>::quiet_NaN();  ///< The least magnitude above zero.
};

/// Compares every member. Two absent ranges are equal, although they are NaN.
HALFWATCH_API bool operator==(const Stats& a, const Stats& b);

/// Contiguous floating-point memory that is not a tensor, such as another runtime's output.
struct Buffer {
  const void* data = nullptr;  ///< The first element, aligned to the size of one.
  c10::ScalarType dtype{};     ///< The format of the elements.
  int64_t count = 0;           ///< The number of elements, not of bytes.
  int device = -1;             ///< The CUDA device that holds the memory, or -1 for the host.
  void* stream = nullptr;      ///< The `cudaStream_t` that writes it.
};

/// Scans the viewed elements, waiting for a GPU if need be. A complex element counts as two, and a
/// sparse tensor as its stored values. Throws Error for what cannot be read.
HALFWATCH_API Stats stats(const at::Tensor& tensor);
/// Scans raw memory, after the work on its stream. Throws Error for a bad buffer.
HALFWATCH_API Stats stats(const Buffer& buffer);

}  // namespace halfwatch
