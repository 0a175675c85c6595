#pragma once

#include <ATen/core/ivalue.h>

#include <optional>
#include <string>

namespace halfwatch::inputs {

/// Throws Error for an unknown name.
at::ScalarType dtype_named(const std::string& name);

/// As reports spell it, for a dtype that dtype_named gave.
std::string name_of(at::ScalarType dtype);

/// Gives `device` to every tensor that `value` holds, at any depth and in place, and `dtype` to the
/// floating-point ones. Tensors that were shared stay shared.
void convert(const c10::IValue& value, std::optional<at::Device> device,
             std::optional<at::ScalarType> dtype);

}  // namespace halfwatch::inputs
