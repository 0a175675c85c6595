#pragma once

#include "ops/op.h"

namespace halfwatch::detail {

/// Whether it is the overload that `x.to(device)` calls, with x's own dtype as an argument.
inline bool changes_device_only(const Op& op) { return op.name == "aten::to" && op.find("layout"); }

}  // namespace halfwatch::detail
