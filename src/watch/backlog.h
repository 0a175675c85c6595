#pragma once

#include <deque>

#include "trace/keep.h"
#include "trace/sketch.h"

namespace halfwatch::detail {

/// Ops whose statistics have not arrived, or that must wait for such an op. They hold their
/// tensors' memory, in case they have to be replayed. The budget counts only what the program is
/// likely to free meanwhile: what a recent op made, and the operand of a cast.
class Backlog {
 public:
  explicit Backlog(int64_t budget) : budget_(budget) {}

  static bool ready(const Step& step);
  /// Waits for the step's statistics.
  static void redeem(Step& step);

  [[nodiscard]] bool empty() const { return entries_.empty(); }
  [[nodiscard]] int64_t bytes() const { return budget_.used(); }
  [[nodiscard]] size_t size() const { return entries_.size(); }
  /// Whether the oldest op can be analyzed, or must be before `bytes` more are held.
  [[nodiscard]] bool due(int64_t bytes) const;
  /// Null if the oldest op has a step.
  [[nodiscard]] Sketch* oldest_sketch() const { return entries_.front().sketch.get(); }

  void push(StepPtr step);
  void push(std::shared_ptr<Sketch> sketch);
  /// Makes steps of the sketches that view the storage, so that they are among its keepers.
  void make_steps(Storage& storage);
  StepPtr pop();
  void drop_oldest() { entries_.pop_front(), ++first_; }
  void clear() { entries_.clear(); }

 private:
  static constexpr size_t kLongest = 4096;

  struct Entry {  // one of the two
    StepPtr step;
    std::shared_ptr<Sketch> sketch;
  };

  void make_step(Entry& entry);

  Budget budget_;
  std::deque<Entry> entries_;
  int64_t first_ = 0;  // the place of the oldest, counted from the watch's first
};

}  // namespace halfwatch::detail
