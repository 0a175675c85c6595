#pragma once

// A model that asks for the limit of its dtype, for a mask or a clamp, would get fp32's in fp32.
// So a planned op gets that in place of fp16's. Everything here needs a NoHookGuard around it.

#include <vector>

#include "naming/call.h"

namespace halfwatch::detail {

/// Widens the masks and guards among `wide`, the fp32 arguments of a call that has run. Returns
/// whether there was a mask.
bool widen_limits(const Call& call, std::vector<c10::IValue>& wide);

/// The values to store in `output`: a widened mask is at the narrow limit again, and not -Inf.
at::Tensor with_narrow_limit(const at::Tensor& wide, const at::Tensor& output);

}  // namespace halfwatch::detail
