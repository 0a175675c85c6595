#pragma once

// Every threshold of the verdict, with its reason. docs/findings.md says how they are used.

#include <algorithm>

#include "core/format.h"

namespace halfwatch::detail {

/// A value that is further from its true value than this share of its row's largest is wrong.
inline constexpr double kTolerance = 0.05;

/// One step of bf16. A value this close to its true value is no worse off than rounding leaves it,
/// and is not followed.
inline constexpr double kNegligible = 1.0 / 128;

/// Down among the subnormals an error is not yet wrong: that depends on what later ops make of it.
/// With fp32's range, the same goes for an error that is far below anything a model computes with.
inline double error_floor(const Limits& format) { return std::max(4 * format.min_normal, 1e-20); }

inline bool has_wide_range(const Limits& format) { return format.max > 1e30; }

/// The largest value that can become zero. Kernels for bf16 and fp32 may skip the subnormals.
inline double flush_limit(const Limits& format) {
  constexpr double kTwoRoundings = 0.501;
  return has_wide_range(format) ? format.min_normal : kTwoRoundings * format.min_subnormal;
}

/// What is left of a cancellation, as a share of the operands, is no true value: first in fp64,
/// then in a kernel that sums in fp32.
inline constexpr double kWideNoise = 1e-12;
inline constexpr double kKernelNoise = 1e-5;

/// In a weighted sum, a smaller share of zeros than this is cancellation. Rounding the operands
/// moves those elements by far more than they lost.
inline constexpr double kChanceZeros = 1e-3;

/// A zero in place of a value this large was not flushed: something failed inside the kernel.
inline constexpr double kSurelyFits = 1e-3;

/// Norm kernels sum squares in fp32, which operands beyond this can overflow.
inline constexpr double kSquaresOverflow = 1e17;

/// Far enough past an fp8 limit that rounding does not explain it.
inline constexpr double kSaturation = 1.1;

/// The smallest magnitude in common use for a mask is BERT's 10,000, which bf16 rounds to this.
inline constexpr double kMaskMagnitude = 9984;

/// A mask that has been scaled down by more than this no longer swamps the scores: fp16's is then
/// above -128.
inline constexpr double kMaskFades = 1.0 / 512;

/// A mask or a clamp beyond this share of the format's limit stands for that limit, and is as much
/// larger in a wider format. T5's guard, the limit less 1,000, is among them.
inline constexpr double kAtLimit = 0.9;

/// Beyond this lie only the limits of fp32 and bf16, which mark places and are no data.
inline constexpr double kWideLimit = 1e38;

/// Takes a value at fp16's limit to about fp32's.
inline constexpr double kWiden = 1e33;

/// Of the ops with kGentle, and the factors of those with kScalesGradient.
inline constexpr double kGentleSlope = 1.2;

/// For this many ops, the first wrong output of a run is followed in case it does no harm: about a
/// layer.
inline constexpr int kLongestReprieve = 64;

/// How many ops may wait, each for the true values of the one before, which are worked out by
/// recursion. Halfway there they are worked out, unless they are those of a NaN.
inline constexpr int kLongestWait = 64;

}  // namespace halfwatch::detail
