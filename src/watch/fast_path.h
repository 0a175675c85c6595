#pragma once

#include "naming/call.h"
#include "watch/pipeline.h"

namespace halfwatch::detail {

/// Does all that an op needs if it makes one tensor in mid range, with nothing to explain, from
/// untainted operands. Else it records nothing, and may leave the output's statistics.
bool take_fast_path(Pipeline& watch, const Call& call, std::optional<Stats>& stats);

}  // namespace halfwatch::detail
