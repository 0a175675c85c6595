#pragma once

#include <deque>

#include "trace/keep.h"

namespace halfwatch::detail {

/// Ops whose statistics have not arrived, or that must wait for such an op. They hold their
/// tensors' memory, in case they have to be replayed.
class Backlog {
 public:
  explicit Backlog(int64_t budget) : budget_(budget) {}

  static bool ready(const Step& step) {
    const auto arrived = [](const Value& value) { return value.ticket.ready(); };
    return std::ranges::all_of(step.outputs, arrived) &&
           std::ranges::all_of(step.inputs, arrived) && step.done.ready() &&
           step.row_peaks.ready() && step.row_zeros.ready();
  }
  /// Waits for the step's statistics.
  static void redeem(Step& step) {
    for (Value& input : step.inputs) input.ticket.redeem();
    for (Value& output : step.outputs) output.ticket.redeem();
    for (Ticket* ticket : {&step.done, &step.row_peaks, &step.row_zeros}) ticket->redeem();
  }

  [[nodiscard]] bool empty() const { return steps_.empty(); }
  [[nodiscard]] size_t size() const { return steps_.size(); }
  /// Whether the oldest op can be analyzed, or must be before `bytes` more are held.
  [[nodiscard]] bool due(int64_t bytes) const {
    return !empty() && (size() > kLongest || budget_.room() < bytes || ready(*steps_.front()));
  }

  void push(StepPtr step) {
    keep(step, budget_, /*hold_outputs=*/true);
    step->waiting = true;
    steps_.push_back(std::move(step));
  }
  StepPtr pop() {
    StepPtr step = std::move(steps_.front());
    steps_.pop_front();
    step->waiting = false;
    return step;
  }
  void clear() { steps_.clear(); }

 private:
  static constexpr size_t kLongest = 4096;

  Budget budget_;
  std::deque<StepPtr> steps_;
};

}  // namespace halfwatch::detail
