#pragma once

// A program as it is once its values are rescaled.

#include <halfwatch/remedy.h>

#include "repair/ranges.h"

namespace halfwatch::detail {

class Scaled {
 public:
  /// `facts` cover all that must fit. The units in `wide` have no limits.
  Scaled(const Graph& graph, Facts facts, const Room& room, const Allowances& allowances,
         const Reasons& wide, const Solver& solve);
  Scaled(const Scaled&) = delete;
  Scaled& operator=(const Scaled&) = delete;

  /// Their facts are of the values as they are stored.
  [[nodiscard]] const Units& units() const { return units_; }
  [[nodiscard]] Conversion conversion(const Reasons& chosen) const;
  /// The writers and readers of values whose quiet rows no scale keeps out of the subnormals.
  [[nodiscard]] Reasons too_wide() const;
  /// `measured` has the true values on the given inputs.
  [[nodiscard]] Plan::Rescaling account(const Conversion& conversion, const Facts& measured) const;

 private:
  [[nodiscard]] Spread stored(const Spread& range, size_t value, int exponent) const;
  [[nodiscard]] bool fits(size_t value, int exponent) const;
  void scale(size_t index);

  const Room& room_;
  Facts facts_;
  Units units_;  // which knows masks by their true size
  Ranges ranges_;
  Scales scales_;
};

}  // namespace halfwatch::detail
