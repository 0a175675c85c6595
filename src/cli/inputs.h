#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string>
#include <vector>

namespace halfwatch::cli {

/// A value for each of a method's `parameters`, from the texts of `--input` and the defaults.
/// Absent if they do not fit. Throws Error for an input that cannot be read.
std::optional<std::vector<c10::IValue>> bind_inputs(c10::ArrayRef<c10::Argument> parameters,
                                                    const std::vector<std::string>& texts);

/// The arguments of one call after another. A call ends when it has them all, or with a file that
/// holds a tuple or a dict of all that it needs. Throws Error if they do not fit.
std::vector<std::vector<c10::IValue>> bind_calls(const std::string& method,
                                                 c10::ArrayRef<c10::Argument> parameters,
                                                 const std::vector<std::string>& texts);

/// Says what the method takes, and how to give it.
std::string wrong_inputs(const std::string& method, c10::ArrayRef<c10::Argument> parameters);

/// A deep copy of bound inputs, which no watch sees being made.
std::vector<c10::IValue> copy_inputs(c10::ArrayRef<c10::Argument> parameters,
                                     const std::vector<c10::IValue>& inputs);

}  // namespace halfwatch::cli
