#pragma once

// Rankings whose tail a flush has put out of order, as a sampler's is.

#include "verdict/shadow_taint.h"

namespace halfwatch::detail {

/// For the indices of a large sort: marks the places that flushed values have, if a replay of one
/// row shows that they are out of order.
bool mark_disorder(ShadowTaint& taint);

/// Whether an op that picks elements by index has left out all those that are marked.
bool picks_no_marks(const ShadowTaint& taint);

}  // namespace halfwatch::detail
