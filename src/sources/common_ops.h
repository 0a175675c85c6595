#pragma once

#include <torch/library.h>

namespace halfwatch::detail {

/// Gives the commonest ops kernels that take the short way past a lone watch, without boxing the
/// call onto a stack and unboxing it again.
void register_common_ops(torch::Library& aten);

}  // namespace halfwatch::detail
