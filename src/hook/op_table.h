#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace halfwatch::detail {

/// What the rules know about ops beyond their schemas. An op with no trait is judged by replay.
enum Trait : uint64_t {
  kAllocates = 1ULL << 0,    // returns memory that it did not write
  kShapeOnly = 1ULL << 1,    // reads only the shape of its first tensor
  kOverwrites = 1ULL << 2,   // writes `self` without reading it
  kBorrowsType = 1ULL << 3,  // reads only the dtype or shape of its second tensor
  kMoves = 1ULL << 4,        // copies all its elements, perhaps to another dtype
  kCasts = 1ULL << 5,
  kPicks = 1ULL << 6,      // copies some elements, and leaves the rest to other readers
  kReplaces = 1ULL << 7,   // copies some elements, and puts others in place of the rest
  kAdds = 1ULL << 8,       // a zero in its output is a cancellation
  kProduct = 1ULL << 9,    // non-zero operands give a non-zero result
  kPositive = 1ULL << 10,  // its exact result is never zero
  kMixes = 1ULL << 11,     // a weighted sum of many elements
  kReduces = 1ULL << 12,
  kShrinks = 1ULL << 13,     // a reduction whose result may be far smaller than its operand
  kNormalizes = 1ULL << 14,  // divides by a statistic that it computes itself
  kSoftmax = 1ULL << 15,     // -Inf means "masked"
  kLimits = 1ULL << 16,      // a finite result for Inf is the right limit
  kGuards = 1ULL << 17,      // clamps
  kCleansNan = 1ULL << 18,   // treats NaN as missing, on purpose
  kHides = 1ULL << 19,       // turns Inf into a zero that is far from the true result
  kPole = 1ULL << 20,        // is exactly infinite at some finite operand
  kGrows = 1ULL << 21,       // can pass even fp64's range
  kAuxiliary = 1ULL << 22,   // the outputs after the first are for the backward pass
  kUnrepeatable = 1ULL << 23,
  kTransparent = 1ULL << 24,  // runs other ops, which are the ones to watch
  kAddsBias = 1ULL << 25,     // adds its first operand, which may be a mask, to a product
  kAdopts = 1ULL << 26,       // announces that its operand was just filled outside the dispatcher
  kOrders = 1ULL << 27,       // says which of two values is the larger
  kTestsInf = 1ULL << 28,     // tells Inf from a large number
  kSeeksLeast = 1ULL << 29,   // returns the place of the least element, so +Inf is its mask
  kKeepsAverages =
      1ULL << 30,  // in training, writes running statistics that its schema calls read-only

  // From the schema.
  kPointwise = 1ULL << 31,
  kMutates = 1ULL << 32,
  kRandom = 1ULL << 33,
  kMetadata = 1ULL << 34,  // changes a tensor's shape or storage in place, but no element
  kCustom = 1ULL << 35,
  kCollective = 1ULL << 36,

  kSelects = kPicks | kReplaces,
  kCopies = kMoves | kSelects,
};

/// `name` is an ATen op without namespace, overload, `_foreach_` prefix or in-place suffix.
uint64_t traits_of(std::string_view name);

/// Ops that always return a view, as "name.overload". They bypass the hook.
std::span<const char* const> pure_views();

}  // namespace halfwatch::detail
