#pragma once

// What the rules can learn about a step. It comes from the records where those are enough, and
// else from a scan, whose result is kept. Nothing here bears on how a suspect stands.

#include "trace/keep.h"

namespace halfwatch::detail {

class Observed {
 public:
  /// With no `scanner`, there are only the records.
  Observed(Step& step, Scanner* scanner) : step(step), scanner_(scanner) {}

  /// Of exactly the viewed elements. Null if there is no record, and they are lost.
  const Stats* exactly(Value& input, bool afresh = false) const;
  /// Of those elements or more.
  const Stats* covering(Value& input) const;
  /// Whether every row holds a magnitude of at least `least`. False if the output is lost.
  [[nodiscard]] bool rows_reach(const Value& output, double least) const;
  /// No magnitude in the other rows is larger than this.
  [[nodiscard]] double largest_in_rows_below(const Value& output, double least) const;
  /// Of an fp8 matmul's first operand. Infinite if that is lost.
  [[nodiscard]] double most_zeros_in_a_row() const;
  /// Sets `lineage` and `mask` in the step's values.
  void trace() const;

  Step& step;

 private:
  Scanner* scanner_;
};

/// The step as its op's model sees it, with the ranges of its operands.
class ObservedCall final : public StepCall {
 public:
  ObservedCall(const Observed& observed, const Value& output);

  [[nodiscard]] Range result() const { return observed_.step.model().output(*this); }

  [[nodiscard]] Range range(size_t input) const override;
  [[nodiscard]] std::optional<int64_t> rows_below(size_t input, int64_t dim,
                                                  double least) const override;
  [[nodiscard]] at::Tensor elements(const Operand& tensor) const override;

 private:
  const Observed& observed_;
};

/// On a GPU each question about rows is a wait, so those that come up in every layer of a healthy
/// model are asked once its op has been queued: of a matmul's output if it weighs by an fp16
/// softmax, which has zeros wherever there is a mask, or reads fp8.
void scan_rows_ahead(Step& step, Scanner& scanner);

}  // namespace halfwatch::detail
