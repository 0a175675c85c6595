#pragma once

// From an op's tainted operands, and its own signs, to what one of its outputs holds.

#include "verdict/operands.h"

namespace halfwatch::detail {

struct Flow {
  std::shared_ptr<ShadowTaint> shadow;
  std::shared_ptr<StatsTaint> by_stats;
};

class Propagation {
 public:
  Propagation(const Context& context, Value& output, const TaintedOperands& all);

  Flow run(Signs signs);

 private:
  void clear_expected(TaintedOperand& operand) const;
  void follow_stats(const TaintedOperand& operand, StatsTaint taint);
  void pass_on(StatsTaint taint, const Stats& blamed);
  void open_singular(bool replayed, const ShadowTaint* taint = nullptr);
  void open_mask();
  void open_clipped(TaintedOperand& operand) const;

  void follow_shadow(Signs signs);
  [[nodiscard]] double largest_cancelled(const Value& terms) const;
  void locate_non_finite(ShadowTaint& taint) const;
  [[nodiscard]] bool can_defer_unbounded(const ShadowTaint& taint) const;
  bool settle_by_bound(ShadowTaint& taint);
  void adopt_bound(ShadowTaint& taint, std::optional<Bound> measured = {});
  bool settle_by_survey(ShadowTaint& taint, const std::optional<Parts>& suspects, bool for_good);
  void settle_by_replay(ShadowTaint& taint, bool for_good);
  [[nodiscard]] Provenance open_own(const Signs& signs, ShadowTaint::Own which,
                                    const Source* found) const;
  void settle_sources(const ShadowTaint& taint) const;
  void do_without_replay(const Signs& signs, const Unknown& why);

  const Context& context_;
  Step& step_;
  Value& output_;
  Stats stats_;
  TaintedOperands operands_;  // those that have a part in the output
  Flow flow_;
  Stats blamed_;  // of the operand that `flow_.by_stats` came from
};

}  // namespace halfwatch::detail
