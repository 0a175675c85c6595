#pragma once

// How each op carries an exponent, for exported programs and ONNX alike.
//
// A value with the exponent e is stored times 2^-e. A rule gives the exponents of an op's arguments
// in order and, after the arrow, of its results. Any whole numbers may be put for its letters.
//
//   _           not a float, or one that the op does not read
//   A?          may be absent, as a bias may
//   A!          may be absent, as a factor of one may, and then A is 0
//   A*          this and all that follow
//   A~          an epsilon that the op holds in fp32
//   epsilon=A~  an attribute
//   | A         of the op's inner values, if that is not the exponent of its first result

#include <halfwatch/detail/scales.h>

#include "ops/op.h"

namespace halfwatch::detail {

/// Whether its operands, its inner values and its result can all be scaled.
bool may_be_rescaled(const Op& op, Arguments args);

}  // namespace halfwatch::detail
