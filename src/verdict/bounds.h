#pragma once

// How large the error of flushed values can be after one more op, from statistics alone.

#include <optional>
#include <span>

#include "verdict/operands.h"

namespace halfwatch::detail {

struct Bound {
  /// A larger element is within rounding of its true value.
  [[nodiscard]] double small() const { return zeros_only ? 0 : error / kNegligible + error; }

  double error = 0;        // no element is further from its true value
  bool zeros_only = true;  // and only zeros are off at all
};

/// `bounds` has one for each of the step's inputs. Absent if no rule gives one for the op.
std::optional<Bound> carry(const Operands& operands, const Value& output,
                           std::span<const Bound> bounds);

}  // namespace halfwatch::detail
