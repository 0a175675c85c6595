#pragma once

#include "naming/call.h"
#include "watch/pipeline.h"

namespace halfwatch::detail {

/// Does all that an op needs if it makes one tensor in mid range, with nothing to explain, from
/// untainted operands. Else it records nothing, and may leave the output's statistics.
bool take_fast_path(Pipeline& watch, const Call& call, std::optional<Stats>& stats);

/// The same for an op whose statistics come late: whether it has been put in the backlog as a
/// Sketch, and whether the oldest op there was one and has needed no more.
bool push_sketch(Pipeline& watch, const Call& call);
bool conclude_sketch(Pipeline& watch);

}  // namespace halfwatch::detail
