#pragma once

// The number formats, as bit patterns. Shared by the CPU scan and the CUDA kernels.

#include <array>
#include <cstdint>
#include <string_view>

#ifdef __CUDACC__
#define HALFWATCH_HD __host__ __device__
#else
#define HALFWATCH_HD
#endif

namespace halfwatch::detail {

enum class Format : uint8_t { fp16, bf16, fp32, fp64, e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, e8m0fnu };
inline constexpr int kFormats = 9;

struct Encoding {
  int bytes;
  int mantissa_bits;
  int bias;
  uint64_t sign;        // the sign bit; 0 for e8m0fnu, which has neither sign nor zero
  uint64_t largest;     // the magnitude of the largest finite value; anything above is Inf or NaN
  bool has_inf;         // Inf is the magnitude after `largest`
  bool minus_zero_nan;  // the pattern of -0 is the format's only NaN
};

HALFWATCH_HD constexpr Encoding encoding(Format format) {
  switch (format) {
    case Format::fp16:
      return {2, 10, 15, 0x8000, 0x7bff, true, false};
    case Format::bf16:
      return {2, 7, 127, 0x8000, 0x7f7f, true, false};
    case Format::fp32:
      return {4, 23, 127, 0x80000000, 0x7f7fffff, true, false};
    case Format::fp64:
      return {8, 52, 1023, 0x8000000000000000, 0x7fefffffffffffff, true, false};
    case Format::e4m3fn:
      return {1, 3, 7, 0x80, 0x7e, false, false};
    case Format::e5m2:
      return {1, 2, 15, 0x80, 0x7b, true, false};
    case Format::e4m3fnuz:
      return {1, 3, 8, 0x80, 0x7f, false, true};
    case Format::e5m2fnuz:
      return {1, 2, 16, 0x80, 0x7f, false, true};
    case Format::e8m0fnu:
      break;
  }
  return {1, 0, 127, 0, 0xff, false, false};
}

/// For the host, where a lookup is quicker.
extern const std::array<Encoding, kFormats> kEncodingOf;

struct Limits {
  std::string_view name;
  double max;
  double min_normal;
  double min_subnormal;
  double epsilon;
};

extern const std::array<Limits, kFormats> kLimitsOf;

inline const Limits& limits(Format format) { return kLimitsOf[static_cast<size_t>(format)]; }
/// Null for a name that is not a format's.
const Limits* limits(std::string_view name);

/// The value of a magnitude as a Tally holds it.
double decode(Format format, uint64_t magnitude);

}  // namespace halfwatch::detail
