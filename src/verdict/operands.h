#pragma once

// The suspects that an op read, and Inf or NaN from outside.

#include "verdict/shadow_taint.h"

namespace halfwatch::detail {

/// What the rules have of one step. They add to `outcomes`, and change nothing else but records of
/// what they have scanned or replayed.
struct Context {
  /// An origin, with the operands' statistics in it.
  [[nodiscard]] Provenance open(const Value* output, Diagnosis diagnosis) const;
  void say(const Provenance& of, decltype(Outcome::is) is) const {
    outcomes.push_back({of, std::move(is)});
  }

  const Observed& observed;
  const OriginTable& origins;
  ReplayBudget& budget;
  Outcomes& outcomes;
};

struct TaintedOperand {
  Value* input;
  Stats stats;  // of what it views
  std::shared_ptr<ShadowTaint> shadow;
  std::shared_ptr<StatsTaint> by_stats;
  Sources sources{};      // of `shadow`, in the view
  bool expected = false;  // the op tests for its infinities, which came from outside
};
using TaintedOperands = c10::SmallVector<TaintedOperand, 2>;

/// Taints, and what the step has done with each.
using Uses = std::vector<std::pair<std::shared_ptr<Taint>, Use>>;

/// Those that hold a suspect in what they view.
TaintedOperands find_tainted(const Context& context, Uses& uses);

}  // namespace halfwatch::detail
