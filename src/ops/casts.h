#pragma once

#include "ops/op.h"

namespace halfwatch::detail {

/// Whether it is the overload that `x.to(device)` calls, with x's own dtype as an argument.
inline bool changes_device_only(const Op& op) { return op.name == "aten::to" && op.find("layout"); }

/// Whether a tensor as its second argument gives the result's dtype, as in `y.type_as(x)`.
inline bool borrows_dtype(const Op& op) { return op.is(kBorrowsType) && op.is(kCasts); }

}  // namespace halfwatch::detail
