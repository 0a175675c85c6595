#pragma once

#include "repair/units.h"

namespace halfwatch::detail {

/// The nodes that compute in fp32 after `model.half()`, because the model casts to it.
std::vector<size_t> behind_own_casts(const Units& units);

}  // namespace halfwatch::detail
