#pragma once

#include <halfwatch/detail/tensors.h>

#include <optional>

#include "verdict/analyzer.h"

namespace halfwatch::detail {

/// Evenly spaced elements of an optimizer's 16-bit weights, from before its step. They show how
/// many updates rounding has undone, whichever kernels the optimizer uses.
class WeightSample {
 public:
  /// Takes those of the first such weight's dtype and device, and passes over what it cannot read.
  explicit WeightSample(const Tensors& weights);

  /// After the step. Absent if too few elements have a gradient.
  [[nodiscard]] std::optional<Updates> updates() const;

 private:
  struct Part {
    at::Tensor weight;
    int64_t first;
    int64_t count;
  };

  /// Of the weight or its gradient; undefined if that is not laid out as the weight is.
  [[nodiscard]] at::Tensor elements(const Part& part, const at::Tensor& tensor) const;
  [[nodiscard]] at::Tensor gather(bool gradients) const;

  std::vector<Part> parts_;
  int64_t stride_ = 1;
  at::Tensor before_;
};

}  // namespace halfwatch::detail
