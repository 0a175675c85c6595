#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <string>

namespace halfwatch::inputs {

/// Throws Error for an unknown name.
at::ScalarType dtype_named(const std::string& name);

/// As reports spell it, for a dtype that dtype_named gave.
std::string name_of(at::ScalarType dtype);

/// Calls `fn` on every tensor that `value` holds, at any depth.
void for_each_tensor_once(const c10::IValue& value, c10::function_ref<void(const at::Tensor&)> fn);

/// In place, so that tensors that were shared stay shared.
void move_to(const c10::IValue& value, at::Device device);

}  // namespace halfwatch::inputs
