#pragma once

#include <deque>

#include "trace/keep.h"

namespace halfwatch::detail {

/// Steps whose statistics have not arrived, or that must wait for such a step. They hold their
/// tensors' memory, in case they have to be replayed.
class Backlog {
 public:
  explicit Backlog(int64_t budget) : budget_(budget) {}

  static bool ready(const Step& step);
  /// Waits for the step's statistics.
  static void redeem(Step& step);

  [[nodiscard]] bool empty() const { return steps_.empty(); }
  [[nodiscard]] size_t size() const { return steps_.size(); }
  /// Whether the oldest step must be judged before `bytes` more are held, even if that is a wait.
  [[nodiscard]] bool full(int64_t bytes) const {
    return steps_.size() > kLongest || budget_.room() < bytes;
  }
  [[nodiscard]] const Step& oldest() const { return *steps_.front(); }

  void push(StepPtr step);
  StepPtr pop();
  void clear() { steps_.clear(); }

 private:
  static constexpr size_t kLongest = 4096;

  Budget budget_;
  std::deque<StepPtr> steps_;
};

}  // namespace halfwatch::detail
