#pragma once

#include <torch/library.h>

namespace halfwatch::detail {

/// Gives the commonest ops kernels that do what the fallback does, without the cost of boxing the
/// call onto a stack and unboxing it again.
void register_common_ops(torch::Library& aten);

}  // namespace halfwatch::detail
