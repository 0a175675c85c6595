#pragma once

// What can be wrong with a request's result, as a scan alone shows it.

#include <cstdint>

namespace halfwatch::detail {

// A symptom has some of these flags, and above them says which part of the result has them.
inline constexpr uint32_t kHoldsNan = 1U << 0U;
inline constexpr uint32_t kHoldsPlusInf = 1U << 1U;
inline constexpr uint32_t kHoldsMinusInf = 1U << 2U;
inline constexpr uint32_t kNothingFinite = 1U << 3U;
inline constexpr uint32_t kAllZero = 1U << 4U;
inline constexpr uint32_t kThrewOverIt = 1U << 5U;  // the exception spoke of NaN or Inf
inline constexpr uint32_t kSymptomBits = 6;

/// What is known of a bad result that no finding explains.
enum class Doubt : uint8_t { not_watched, partly_watched, rerun_threw, not_reproduced };

}  // namespace halfwatch::detail
