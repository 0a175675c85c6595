#pragma once

// Deferred replays that are run to their end: because they are about to lose their operands, or
// because their readers have paid for as much already.

#include "verdict/shadow_taint.h"

namespace halfwatch::detail {

/// Works out its patches if they are few, and else its marks, if its bound may not do.
void work_out_for_good(ShadowTaint& taint);

/// Works out the patches of the element-wise ops and long sums that led to its operands, where
/// those are few. Each then tells the next exactly which elements to look at, as a bound on a sum
/// does not. Returns whether it has worked out any.
bool work_out_sparse_operands(ShadowTaint& taint);

/// Whether replays have asked for as many of its true values as it has, and found few that are off.
bool is_overdue(const ShadowTaint& taint);

/// Measures each such taint among this one and those that it waits for, the oldest first. A loose
/// bound in a residual stream would otherwise have every later op replay all the ops before it.
void work_out_overdue(ShadowTaint& taint);

}  // namespace halfwatch::detail
