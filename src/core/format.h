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

// A format, its name in reports, LibTorch's ScalarType for it, and the members of its Encoding.
// clang-format off
#define HALFWATCH_EVERY_TORCH(ROW)                                                                       \
  ROW(fp16,     "fp16",         Half,            2, 10, 15,   0x8000,      0x7bff,     true,  false)    \
  ROW(bf16,     "bf16",         BFloat16,        2, 7,  127,  0x8000,      0x7f7f,     true,  false)    \
  ROW(fp32,     "fp32",         Float,           4, 23, 127,  0x80000000,  0x7f7fffff, true,  false)    \
  ROW(fp64,     "fp64",         Double,          8, 52, 1023, 1ULL << 63U, 0x7fefffffffffffff, true, false) \
  ROW(e4m3fn,   "fp8_e4m3fn",   Float8_e4m3fn,   1, 3,  7,    0x80,        0x7e,       false, false)    \
  ROW(e5m2,     "fp8_e5m2",     Float8_e5m2,     1, 2,  15,   0x80,        0x7b,       true,  false)    \
  ROW(e4m3fnuz, "fp8_e4m3fnuz", Float8_e4m3fnuz, 1, 3,  8,    0x80,        0x7f,       false, true)     \
  ROW(e5m2fnuz, "fp8_e5m2fnuz", Float8_e5m2fnuz, 1, 2,  16,   0x80,        0x7f,       false, true)     \
  ROW(e8m0fnu,  "fp8_e8m0fnu",  Float8_e8m0fnu,  1, 0,  127,  0,           0xff,       false, false)
#define HALFWATCH_NEWER_TORCH(ROW)                                                                      \
  ROW(e5m3fnu,  "fp8_e5m3fnu",  Float8_e5m3fnu,  1, 3,  15,   0,           0xfe,       false, false)
// clang-format on

// All of them, and those that this LibTorch has a dtype for.
#define HALFWATCH_FORMATS(ROW) HALFWATCH_EVERY_TORCH(ROW) HALFWATCH_NEWER_TORCH(ROW)
#if __has_include(<torch/headeronly/util/Float8_e5m3fnu.h>)
#define HALFWATCH_DTYPES(ROW) HALFWATCH_FORMATS(ROW)
#else
#define HALFWATCH_DTYPES(ROW) HALFWATCH_EVERY_TORCH(ROW)
#endif

#define HALFWATCH_ENUMERATOR(format, ...) format,
enum class Format : uint8_t { HALFWATCH_FORMATS(HALFWATCH_ENUMERATOR) };
#undef HALFWATCH_ENUMERATOR

#define HALFWATCH_NAME(format, name, ...) std::string_view(name),
inline constexpr std::array kFormatNames{HALFWATCH_FORMATS(HALFWATCH_NAME)};
#undef HALFWATCH_NAME
inline constexpr int kFormats = kFormatNames.size();

struct Encoding {
  int bytes;
  int mantissa_bits;
  int bias;
  uint64_t sign;        // the sign bit; 0 for a format of scales, which has none
  uint64_t largest;     // the magnitude of the largest finite value; anything above is Inf or NaN
  bool has_inf;         // Inf is the magnitude after `largest`
  bool minus_zero_nan;  // the pattern of -0 is the format's only NaN
};

HALFWATCH_HD constexpr Encoding encoding(Format format) {
  switch (format) {
#define HALFWATCH_CASE(format, name, scalar_type, ...) \
  case Format::format:                                 \
    return {__VA_ARGS__};
    HALFWATCH_FORMATS(HALFWATCH_CASE)
#undef HALFWATCH_CASE
  }
  return {};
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
