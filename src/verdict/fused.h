#pragma once

// The rules for a step that has a formula, where other steps have their op's traits.

#include "verdict/bounds.h"
#include "verdict/detect.h"

namespace halfwatch::detail::fused {

/// Whether its literals and its operands account for the output's Inf and NaN.
bool explained(const Operands& operands, const Value& output);

/// Whether a literal or an operand brings an infinity.
bool meets_infinity(const Step& step);

/// Whether the output has zeros that an infinity in that input could have left. False for a step
/// with no formula.
bool may_hide_infinity(const Step& step, const Value& input);

void detect_zeros(const Operands& operands, const Value& output, Signs& signs);

std::optional<Bound> carry(const Operands& operands, std::span<const Bound> bounds);

/// The traits of an op that did to that input, which `held` describes, what the step has done. For
/// a step with no formula, its own.
uint64_t traits_on(const Step& step, const Value& input, const Stats& held, const Stats& output);

}  // namespace halfwatch::detail::fused
