#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace halfwatch::detail {

/// What the rules know about ops beyond their schemas. An op with no trait is judged by replay.
enum Trait : uint64_t {
  // What it reads and writes.
  kAllocates = 1ULL << 0,      // returns memory that it did not write
  kShapeOnly = 1ULL << 1,      // reads only the shape of its first tensor
  kOverwrites = 1ULL << 2,     // writes `self` without reading it
  kBorrowsType = 1ULL << 3,    // reads only the dtype or shape of its second tensor
  kAuxiliary = 1ULL << 4,      // the outputs after the first are for the backward pass
  kKeepsAverages = 1ULL << 5,  // in training, writes statistics that its schema calls read-only
  kAdopts = 1ULL << 6,         // announces that its operand was just filled outside the dispatcher
  kTransparent = 1ULL << 7,    // runs other ops, which are the ones to watch
  kUnrepeatable = 1ULL << 8,

  // What it does with values.
  kMoves = 1ULL << 9,  // copies all its elements, perhaps to another dtype
  kCasts = 1ULL << 10,
  kPicks = 1ULL << 11,     // copies some elements, and leaves the rest to other readers
  kReplaces = 1ULL << 12,  // copies some elements, and puts others in place of the rest
  kAdds = 1ULL << 13,      // a zero in its output is a cancellation
  kProduct = 1ULL << 14,   // non-zero operands give a non-zero result
  kDivides = 1ULL << 15,   // by its second operand
  kPositive = 1ULL << 16,  // its exact result is never zero
  kMixes = 1ULL << 17,     // a weighted sum of many elements
  kAddsBias = 1ULL << 18,  // adds its first operand, which may be a mask, to such a sum
  kReduces = 1ULL << 19,
  kNormalizes = 1ULL << 20,       // divides by a statistic that it computes itself
  kSoftmax = 1ULL << 21,          // -Inf means "masked"
  kLimits = 1ULL << 22,           // a finite result for Inf is the right limit
  kGuards = 1ULL << 23,           // clamps
  kCleansNan = 1ULL << 24,        // treats NaN as missing, on purpose
  kPole = 1ULL << 25,             // is exactly infinite at some finite operand
  kGrows = 1ULL << 26,            // can pass even fp64's range
  kNeverFlushes = 1ULL << 27,     // a zero in its output is exact
  kGentle = 1ULL << 28,           // its slope is at most 1.2, so an operand's error hardly grows
  kSums = 1ULL << 29,             // an error grows at most by the number of terms
  kScalesGradient = 1ULL << 30,   // multiplies its first operand by a gentle function of the others
  kRanks = 1ULL << 31,            // its indices are the places of the largest or the least elements
  kTestsFinite = 1ULL << 32,      // tells Inf or NaN from a number
  kChecksGradients = 1ULL << 33,  // a GradScaler's test for Inf and NaN
  kEndsScaledStep = 1ULL << 34,   // a GradScaler's update of its scale
  kNeedsDigits = 1ULL << 35,      // periodic or stepped: a large operand's last bits decide

  // Which parts of it can be run alone.
  kPointwise = 1ULL << 36,
  kKeepsOrder = 1ULL << 37,  // its output has the elements of its operand, in order
  kAlongDim = 1ULL << 38,    // each slice along `dim`
  kMatmul = 1ULL << 39,      // each row of each matrix
  kAttention = 1ULL << 40,   // each query of each head
  kPerSample = 1ULL << 41,
  kFolds = 1ULL << 42,    // any stretch of what it reduces, and then the results
  kByValue = 1ULL << 43,  // which elements it picks depends on their values

  // From the schema.
  kForeach = 1ULL << 44,  // works on lists, item by item
  kBackward = 1ULL << 45,
  kMutates = 1ULL << 46,
  kRandom = 1ULL << 47,
  kMetadata = 1ULL << 48,  // changes a tensor's shape or storage in place, but no element
  kCustom = 1ULL << 49,
  kCollective = 1ULL << 50,
  kReleases = 1ULL << 51,  // no op: a compiled model is done with a buffer, and may use it again

  // On a GPU.
  kAsserts = 1ULL << 52,         // a NaN in its operand ends in a device-side assert
  kPadsStatistics = 1ULL << 53,  // fused attention: its logsumexp is padded, or not all written
  kScatters = 1ULL << 54,        // copies its last tensor to places in `self` that indices choose
  kTakesFp8 = 1ULL << 55,        // a matmul that has no kernel for wider operands

  kSelects = kPicks | kReplaces,
  kCopies = kMoves | kSelects,
};

/// `name` is an ATen op without namespace, overload, `_foreach_` prefix or in-place suffix.
uint64_t traits_of(std::string_view name);

/// Ops that always return a view, as "name.overload". They bypass the hook.
std::span<const char* const> pure_views();

}  // namespace halfwatch::detail
