#pragma once

// What a fused kernel can have made of its operands, worked out from their statistics alone.

#include "trace/step.h"

namespace halfwatch::detail {

struct Estimate {
  [[nodiscard]] double peak() const { return std::max(-low, high); }

  double low = -HUGE_VAL;  // of the finite values
  double high = HUGE_VAL;
  double least = 0;  // no value lies between this and zero, but what a cancellation leaves
  bool zero = true;  // a value may be zero, and not by cancellation
  bool mask = false;
  bool infinite = false;   // a literal or an operand brings an infinity
  bool narrowed = false;   // on the way, a value that may not fit was cast to a narrow format
  bool saturated = false;  // the values crowd at the ends of the range, as those of tanh do
  double error = 0;        // that the operands' errors can cause
  bool zeros_only = true;  // and only in values that are zero
};

/// What is known of an operand. Without statistics, its values may be any of its format.
struct Known {
  const Stats* stats = nullptr;
  double error = 0;
  bool zeros_only = true;
};

/// Of the output of a step that has a formula. `known` gets the place in `step.inputs`.
Estimate estimate(const Step& step, c10::function_ref<Known(size_t)> known);
/// From the records alone.
Estimate estimate(const Step& step);

}  // namespace halfwatch::detail
