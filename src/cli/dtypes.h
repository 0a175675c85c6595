#pragma once

#include <ATen/core/ivalue.h>
#include <halfwatch/report.h>

#include <optional>
#include <string>

namespace halfwatch::cli {

/// Throws Error for an unknown name.
at::ScalarType dtype_named(const std::string& name);

/// Gives `device` to every tensor that `value` holds, at any depth and in place, and `dtype` to the
/// floating-point ones. Tensors that were shared stay shared.
void convert(const c10::IValue& value, std::optional<at::Device> device,
             std::optional<at::ScalarType> dtype);

/// The report of a run that was meant to be in `dtype`: not ok if no op was, and with a warning if
/// most were not, or if one that was not may be behind a dtype_mismatch.
Report held_to(const Report& report, at::ScalarType dtype);

}  // namespace halfwatch::cli
