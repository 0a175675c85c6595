#pragma once

// Every threshold of the verdict, with its reason. docs/findings.md says how they are used.

#include <algorithm>
#include <cmath>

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

/// An optimizer divides by the root of its state plus `epsilon`, if it has one. An error of this
/// much in a gradient or in that state changes no update by more than rounding does.
inline double optimizer_floor(double epsilon) {
  return std::min(std::pow(kNegligible * epsilon, 2), error_floor(limits(Format::fp32)));
}

inline bool has_wide_range(const Limits& format) { return format.max > 1e30; }

/// The largest value that can become zero. Kernels for bf16 and fp32 may skip the subnormals.
inline double flush_limit(const Limits& format) {
  constexpr double kTwoRoundings = 0.501;
  return has_wide_range(format) ? format.min_normal : kTwoRoundings * format.min_subnormal;
}

/// Below this, to round among the subnormals can move a value by more than 3%. fp8 rounds by as
/// much anywhere, so for it that is where its normal values end.
inline double coarse_limit(const Limits& format) {
  return std::min(16 * format.min_subnormal, format.min_normal);
}

/// A tensor whose largest value is below this many times the smallest normal one is mostly
/// subnormal.
inline constexpr double kMostlySubnormal = 8;

/// What is left of a cancellation, as a share of the operands, is no true value: first in fp64,
/// then in a kernel that sums in fp32.
inline constexpr double kWideNoise = 1e-12;
inline constexpr double kKernelNoise = 1e-5;

/// In a weighted sum, a smaller share of zeros than this is cancellation. Rounding the operands
/// moves those elements by far more than they lost.
inline constexpr double kChanceZeros = 1e-3;

/// Among fewer elements such zeros are so rare that it costs little to follow them.
inline constexpr int64_t kLargeSum = int64_t{1} << 18;

/// A zero in place of a value this large was not flushed: something failed inside the kernel.
inline constexpr double kSurelyFits = 1e-3;

/// Norm kernels sum squares in fp32, which operands beyond this can overflow.
inline constexpr double kSquaresOverflow = 1e17;

/// Between this and its reciprocal, three factors still fit fp32.
inline constexpr double kModerate = 1e10;

/// Far enough past an fp8 limit that neither rounding explains it, nor a scale that is a power of
/// two, with which the MX formats clip values of up to 512 to 448.
inline constexpr double kSaturation = 1.15;

/// The smallest magnitude in common use for a mask is BERT's 10,000, which bf16 rounds to this.
inline constexpr double kMaskMagnitude = 9984;

/// A mask that has been scaled down by more than this no longer swamps the scores: fp16's is then
/// above -128.
inline constexpr double kMaskFades = 1.0 / 512;

/// The mask value that a fix line offers.
inline constexpr double kUsualMask = 1e4;

/// A mask stays one under a temperature of down to 0.01.
inline constexpr double kLargestMaskFactor = 100;

/// In a row that is all masked, rounding can move the scores this far apart: two steps of fp16.
inline constexpr double kRoundedMask = 64;

/// A mask or a clamp beyond this share of the format's limit stands for that limit, and is as much
/// larger in a wider format. T5's guard, the limit less 1,000, is among them.
inline constexpr double kAtLimit = 0.9;

/// A value that an op chooses is a format's limit if it is within this share of it, as fp16's is in
/// bf16. Data that happens to lie near a limit is not.
inline constexpr double kIsLimit = 1e-3;

/// The narrow format at whose limit one end of a clamp's output lies, if there is one.
inline const Limits* limit_near(double low, double high) {
  for (const Format format : {Format::e4m3fnuz, Format::e4m3fn, Format::e5m2, Format::fp16}) {
    for (const double share : {-low / limits(format).max, high / limits(format).max}) {
      if (share >= kAtLimit && share <= 1 + kNegligible) return &limits(format);
    }
  }
  return nullptr;
}

/// By how many bits a value must be scaled `up` or down to be a normal one, with one to spare.
inline double bits_to_fit(double size, const Limits& format, bool up) {
  return std::max(std::ceil(std::log2(up ? format.min_normal / size : size / format.max)), 0.0) + 1;
}

/// An outside tensor of up to so many elements, as a norm's weights are, is scanned at first use.
inline constexpr int64_t kSmallTensor = 8192;

/// Beyond this lie only the limits of fp32 and bf16, which mark places and are no data.
inline constexpr double kWideLimit = 1e38;

/// Takes a value at fp16's limit to about fp32's.
inline constexpr double kWiden = 1e33;

/// No slope of tanh, sigmoid, GELU and the like is steeper.
inline constexpr double kLipschitzBound = 1.2;

/// For this many ops, a wrong output is followed in case it does no harm: about a layer.
inline constexpr int kLongestPending = 64;

/// Up to this share of NaN, it costs little to work out the true values at once.
inline constexpr double kFewNan = 1.0 / 64;

/// Suspects are dense if one element in so many is one, and they are at least this many. Below
/// that, patches cost less than to run LibTorch's kernels on all the elements.
inline constexpr int64_t kDenseShare = 16;
inline constexpr int64_t kDenseFrom = 16384;

/// With so many terms for an element, to keep a true value costs little beside working it out.
inline constexpr int64_t kDeepSum = 256;

/// Each request for some rows of a matmul reads the weight. At this many, all are worked out at
/// once.
inline constexpr int kMostPulls = 8;

/// Patches that do not fit are worked out again for each reader. Past this many such ops in a row,
/// that would take time out of all proportion, and only the largest error is kept.
inline constexpr int kMostReworked = 4;

/// How many ops may wait, each for the true values of the one before, which are worked out by
/// recursion. Halfway there they are worked out, unless they are those of a NaN.
inline constexpr int kLongestWait = 64;

/// An optimizer's step has failed if it leaves this share of the weights that have a gradient as
/// they were. Up to half stay so in sound steps too, whose small updates are mostly noise.
inline constexpr double kMostUpdatesLost = 0.75;

/// So many weights give that share to a percent, and fewer updates than this say nothing.
inline constexpr int64_t kSampledWeights = 16384;
inline constexpr int64_t kFewestUpdates = 32;

/// A climb needs so many readings, a loss of so many bits, and a slope of so many standard errors:
/// many, since each op of a model is tried, over several stretches of the run.
inline constexpr size_t kFewestReadings = 5;
inline constexpr double kLeastClimb = 0.5;
inline constexpr double kSureClimb = 6;

/// In a steady climb, the slope of neither half is further from that of the whole than this factor.
inline constexpr double kSteadyClimb = 1.6;

/// Early in a healthy run, small values grow fast. A climb counts only once this few bits are left,
/// which in fp16 is from 64 up, or once it has gone on for as many bits as fp16 has above 1.
inline constexpr double kNearLimit = 10;
inline constexpr double kRunaway = 16;

/// Values grow for a while in any healthy run, so a climb is taken to last for no more than so many
/// times as long as it has.
inline constexpr double kFurthestForecast = 4;

}  // namespace halfwatch::detail
