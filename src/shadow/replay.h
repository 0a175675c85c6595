#pragma once

// Running a whole op again in a wider type. Everything here needs a NoHookGuard around it.

#include <c10/util/FunctionRef.h>

#include <optional>
#include <vector>

#include "trace/step.h"

namespace halfwatch::detail {

/// Gives the values to use for a floating-point operand, in any floating dtype, or an undefined
/// tensor if they are lost.
using Substitute = c10::function_ref<at::Tensor(const at::Tensor& operand)>;

/// The op's arguments in `wide`. Whatever the op writes into is a copy. Absent if the op cannot be
/// repeated, or its operands would take more than `budget` bytes.
std::optional<std::vector<c10::IValue>> widen(const Op& op, Arguments args, at::ScalarType wide,
                                              int64_t budget, Substitute substitute);

/// As arguments_with(), and with `wide` for each argument that names a floating-point dtype.
std::vector<c10::IValue> wide_arguments(
    const Step& step, at::ScalarType wide,
    c10::function_ref<at::Tensor(const Value*, const at::Tensor&, size_t)> make);

/// What OpModel::run() gives, or nothing if there are no arguments or the op throws.
std::vector<at::Tensor> try_op(const Op& op, const std::optional<std::vector<c10::IValue>>& args);

/// The wide counterpart of an output in fp64, or an undefined tensor.
at::Tensor counterpart(const std::vector<at::Tensor>& wide, const Value& output);

/// For each output of an fp16 step: whether it is wrong, and by far more than rounding explains.
/// The op runs again in fp32, whole and on its own device. Empty if it cannot, or not in `budget`
/// bytes.
std::vector<bool> fails_in_fp16(const Step& step, int64_t budget);

/// All of the tensor's storage, as a flat tensor of its dtype.
at::Tensor whole_storage(const at::Tensor& tensor);

}  // namespace halfwatch::detail
