#pragma once

#include "repair/units.h"

namespace halfwatch::detail {

/// Sets Facts::Node::grows from the facts of kSteps inputs of growing size.
void mark_growth(Facts& facts, const Units& units, const std::vector<Facts>& steps, bool unfused);

}  // namespace halfwatch::detail
