#pragma once

#include "ops/op.h"

namespace halfwatch::detail {

/// A bound on the scores, squares or sums that an op's kernel keeps to itself, and that become
/// tensors where it is made of plain ops, as in ONNX. 0 if it has none. Needs a NoHookGuard.
double peak_inside(const Op& op, Arguments args, const at::Tensor& result);

}  // namespace halfwatch::detail
