#pragma once

#include <deque>

#include "verdict/step.h"

namespace halfwatch::detail {

/// Steps whose statistics have not arrived, or that must wait for such a step. They keep their
/// tensors for replay; past the byte budget the oldest keep only weak references.
class Backlog {
 public:
  explicit Backlog(int64_t budget) : budget_(budget) {}

  static bool ready(const Step& step);
  /// Waits for the step's statistics.
  static void redeem(Step& step);

  [[nodiscard]] bool empty() const { return steps_.empty(); }
  [[nodiscard]] size_t size() const { return steps_.size(); }
  [[nodiscard]] const Step& oldest() const { return steps_.front(); }

  void push(Step&& step);
  Step pop();

 private:
  void let_go(Step& step);

  int64_t budget_;
  int64_t held_ = 0;
  size_t first_holding_ = 0;
  std::deque<Step> steps_;
};

}  // namespace halfwatch::detail
