#pragma once

// What must be wide whether or not a narrow run on the given inputs shows it.

#include <c10/util/FunctionRef.h>

#include "repair/units.h"

namespace halfwatch::detail {

/// A narrow mask must outweigh the difference of any two scores, with as much again to spare.
inline constexpr double kMaskOutweighs = 4;

/// Nodes with the same key are the same op in each layer, and are tried together.
std::string key_of(const Graph::Node& node);

/// Whether the program gives the same results when these nodes, and those that passed before, have
/// only the narrow range.
using Harmless = c10::function_ref<bool(const std::set<size_t>& nodes)>;

/// With `unfused`, the program will run where attention and norms are made of plain ops.
Reasons find_needs(const Units& units, const Room& room, bool unfused, Harmless harmless);
/// What was harmless on the given inputs need not be tried again: each trial runs the others too.
Reasons further_needs(const Units& units, const Room& room, bool unfused,
                      const std::set<size_t>& harmless);
/// Those that rescaling cannot remove.
Reasons needs_at_any_scale(const Units& units, const Room& room);

}  // namespace halfwatch::detail
