#pragma once

#include <vector>

#include "core/op.h"

namespace halfwatch::detail {

/// What a GPU's fused attention op computes, forward or backward, on any device and in any dtype.
/// Its own kernels have no fp64, and replays run on the host. Gives no auxiliary outputs and reads
/// none. Throws Error for dropout and for the variants that it does not know. Needs a Quiet.
std::vector<at::Tensor> attend(const Op& op, Arguments args);

}  // namespace halfwatch::detail
