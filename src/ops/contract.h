#pragma once

#include "ops/table.h"

namespace halfwatch::detail {

/// A sum of products of all its operands but a bias.
class Contraction : public OpModel {
 public:
  [[nodiscard]] Range output(const OpCall& call) const override;
  [[nodiscard]] Inner inner(const OpCall& call) const override;
  [[nodiscard]] Handling handling(const Op& op, Arguments args, size_t position) const override;

 protected:
  /// With `once`, no element of a factor is in more than one term of a sum.
  static Range weighted_sum(const std::vector<Range>& factors, double count, bool once = true);
  /// The most products in one element.
  [[nodiscard]] virtual double terms(const OpCall& call) const;
};

}  // namespace halfwatch::detail
