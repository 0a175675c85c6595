#pragma once

// Running an op again in a wider type. Everything here needs a Quiet around it.

#include <c10/util/FunctionRef.h>

#include <optional>
#include <vector>

#include "hook/op.h"

namespace halfwatch::detail {

/// Whether running the op again would have no effect but its result.
bool repeatable(const Op& op, Arguments args);

/// Gives the values to use for a floating-point operand, in any floating dtype, or an undefined
/// tensor if they are lost.
using Substitute = c10::function_ref<at::Tensor(const at::Tensor& operand)>;

/// The op's arguments in `wide`. Whatever the op writes into is a copy. Absent if the op cannot be
/// repeated, or its operands would take more than `budget` bytes.
std::optional<std::vector<c10::IValue>> widen(const Op& op, Arguments args, at::ScalarType wide,
                                              int64_t budget, Substitute substitute);

/// The op's outputs, numbered as by for_each_output. Throws what the op throws.
std::vector<at::Tensor> call_op(const Op& op, const std::vector<c10::IValue>& args);

/// Like call_op, but empty if there are no arguments or the op throws.
std::vector<at::Tensor> try_op(const Op& op, const std::optional<std::vector<c10::IValue>>& args);

/// All of the tensor's storage, as a flat tensor of its dtype.
at::Tensor whole_storage(const at::Tensor& tensor);

/// Other values for the elements of one storage, in another dtype. Any view of the storage has its
/// counterpart here.
class Shadow {
 public:
  /// A copy of the storage behind `tensor`, with `values` in place of the viewed elements.
  Shadow(const at::Tensor& tensor, const at::Tensor& values);

  /// Undefined if the tensor reads the storage as another dtype, or the storage has grown.
  [[nodiscard]] at::Tensor view(const at::Tensor& tensor) const;
  [[nodiscard]] int64_t bytes() const { return static_cast<int64_t>(flat_.nbytes()); }

 private:
  at::Tensor flat_;
  at::ScalarType original_;
};

}  // namespace halfwatch::detail
