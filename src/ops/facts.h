#pragma once

#include <cstdint>
#include <string_view>

namespace halfwatch::detail {

/// What holds for every call of an op. All that depends on the arguments is in its OpModel.
enum Fact : uint64_t {
  // The roles of its parameters.
  kAllocates = 1ULL << 0,         // returns memory that it did not write
  kShapeOnly = 1ULL << 1,         // reads only the shape of its first tensor
  kOverwrites = 1ULL << 2,        // writes `self` without reading it
  kBorrowsType = 1ULL << 3,       // reads only the dtype or shape of its second tensor
  kAuxiliary = 1ULL << 4,         // the outputs after the first are for the backward pass
  kKeepsAverages = 1ULL << 5,     // in training, writes statistics that its schema calls read-only
  kPadsStatistics = 1ULL << 6,    // fused attention: its logsumexp is padded, or not all written
  kScatters = 1ULL << 7,          // copies its last tensor to places in `self` that indices choose
  kAdopts = 1ULL << 8,            // says that its operand was just filled outside the dispatcher
  kTransparent = 1ULL << 9,       // runs other ops, which are the ones to watch
  kAsserts = 1ULL << 10,          // on a GPU, a NaN in its operand ends in a device-side assert
  kUnrepeatable = 1ULL << 11,     // to run it again would have an effect
  kSeedsGradient = 1ULL << 12,    // makes the gradient that a backward pass starts from
  kChecksGradients = 1ULL << 13,  // a GradScaler's test for Inf and NaN
  kEndsScaledStep = 1ULL << 14,   // a GradScaler's update of its scale

  // From the schema.
  kPointwise = 1ULL << 15,
  kForeach = 1ULL << 16,  // works on lists, item by item
  kBackward = 1ULL << 17,
  kMutates = 1ULL << 18,
  kRandom = 1ULL << 19,
  kMetadata = 1ULL << 20,  // changes a tensor's shape or storage in place, but no element
  kCustom = 1ULL << 21,
  kCollective = 1ULL << 22,

  // For the fast path, which has no time to ask a model.
  kExact = 1ULL << 23,          // its small results are not rounded: it copies or adds
  kProbabilities = 1ULL << 24,  // or their logarithms: what it gives is judged against 1
  kHidesInFp16 = 1ULL << 25,    // its model may doubt what it does inside, for any fp16 operands
  kHidesExtremes = 1ULL << 26,  // or for huge or tiny ones in any format

  // Its family, for repairs and for naming, which see ops with no arguments.
  kMoves = 1ULL << 27,  // copies all its elements, perhaps to another dtype
  kCasts = 1ULL << 28,
  kPicks = 1ULL << 29,     // copies some elements, and leaves the rest to other readers
  kReplaces = 1ULL << 30,  // copies some elements, and puts others in place of the rest
  kAdds = 1ULL << 31,
  kProduct = 1ULL << 32,
  kDivides = 1ULL << 33,
  kPole = 1ULL << 34,      // is infinite at some finite operand
  kGuards = 1ULL << 35,    // clamps
  kMixes = 1ULL << 36,     // a weighted sum of many elements
  kAddsBias = 1ULL << 37,  // adds its first operand to such a sum
  kConvolves = 1ULL << 38,
  kAttention = 1ULL << 39,
  kSoftmax = 1ULL << 40,
  kReduces = 1ULL << 41,
  kNormalizes = 1ULL << 42,
  kNeedsDigits = 1ULL << 43,  // periodic or stepped: a large operand's last bits decide

  kExponential = 1ULL << 44,
  kLogarithms = 1ULL << 45,      // of probabilities
  kSavesNoOperand = 1ULL << 46,  // autograd keeps none of its floating-point operands
  kStepsOptimizer = 1ULL << 47,  // updates all of a model's weights and their state in one call
  kCopies = kMoves | kPicks | kReplaces,
};

/// `name` is an ATen op without namespace, overload, `_foreach_` prefix or in-place suffix.
uint64_t facts_of(std::string_view name);

}  // namespace halfwatch::detail
