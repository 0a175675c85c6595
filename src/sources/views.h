#pragma once

#include <torch/library.h>

namespace halfwatch::detail {

/// Views make no step. Listeners hear only of the tensors that they make, and of the one view by
/// which Python takes values out of a tensor.
void register_views(torch::Library& aten);

/// Tells this thread's listeners, if they care.
void tell_of_view(const at::Tensor& operand, const at::Tensor& view);

}  // namespace halfwatch::detail
