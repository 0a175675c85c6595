#pragma once

#include <halfwatch/remedy.h>

#include "repair/units.h"

namespace halfwatch::detail {

/// Tells in the plan what is kept wide and why, how much is narrow, and what was not run.
/// `precautions` are the units that only a planted outlier needs.
void account_for(Plan& plan, const Units& units, const Reasons& chosen,
                 const std::set<size_t>& precautions);

}  // namespace halfwatch::detail
