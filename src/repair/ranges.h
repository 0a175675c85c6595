#pragma once

// What a solver is told of a program, so that it can rescale it.

#include "repair/units.h"

namespace halfwatch::detail {

/// What experiments on the unscaled program have shown.
struct Allowances {
  std::set<size_t> harmless;         // the nodes that may leave the range
  std::set<std::string> quiet_rows;  // the keys of nodes whose rows matter even below the range
  bool unfused = false;
  bool fit_all = false;  // the harmless nodes too, where they can
};

Ranges ranges_of(const Units& units, const Room& room, const Allowances& allowances,
                 const Reasons& wide);

}  // namespace halfwatch::detail
