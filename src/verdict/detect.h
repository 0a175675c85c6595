#pragma once

// What statistics alone say about an output.

#include "core/diagnosis.h"
#include "verdict/elements.h"
#include "verdict/operands.h"

namespace halfwatch::detail {

/// What the op itself may have done. The parts of Setting are for the replay that tells.
struct Signs : Setting {
  bool non_finite = false;               // Inf or NaN that the operands do not explain
  bool honest_pole = false;              // the logarithm of zeros that were there
  std::optional<double> flushed_scalar;  // a scalar that is zero in the output's format

  [[nodiscard]] bool need_replay() const { return non_finite || saturates || inside; }
};

/// `mask` if the output holds one. Without `shortcuts`, operands that seem to explain its zeros do
/// not.
Signs detect(const Operands& operands, const Value& output, bool mask, bool shortcuts);

/// For an op whose floating-point operands have the dtype of its output: whether its zeros need no
/// look at those, as a ReLU's do not.
bool only_moves_zeros(const Op& op, Arguments args, const Stats& output);

/// Whether the operands' Inf and NaN account for the output's.
bool explained(const Operands& operands, const Value& output);

/// Why an op gave Inf or NaN that no operand is to blame for. Unless it was `replayed` and did the
/// same in fp64, that may be an overflow. `op` is the step's, or the one at fault inside it.
Cause classify_singularity(const Operands& operands, const Op& op, const Value& output,
                           bool replayed);

/// Before an in-place op: whether the records leave room for a result out of range.
bool can_leave_range(const Step& step);

}  // namespace halfwatch::detail
