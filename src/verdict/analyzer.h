#pragma once

#include "verdict/taint_table.h"

namespace halfwatch::detail {

/// What an optimizer's step has done to 16-bit weights, as shares of those that have a gradient.
struct Updates {
  const Limits* format;
  double unmoved;
  double squared_to_zero;  // their gradients' squares are zero in that format
};

/// Takes steps in the order of their ops, has the rules look at each, and commits what they say.
/// docs/findings.md states the rules. Not thread-safe.
class Analyzer {
 public:
  /// Nothing here changes a verdict.
  struct Settings {
    int64_t replay_bytes;
    double near_miss;      // the share of a format's limit above which an output gets a note
    bool reports_at_once;  // every suspect is a finding however it ends, so it need not wait
    bool shortcuts;
    int64_t dense_from;  // so many suspect elements may get a dense replay
  };

  Analyzer(const Settings& settings, Verdicts& verdicts, Scanner& scanner, const Namer& namer)
      : origins(verdicts, namer),
        settings_(settings),
        scanner_(scanner),
        budget_(settings.replay_bytes, settings.shortcuts, settings.dense_from),
        taints_(scanner, budget_) {}

  /// The step's statistics must have arrived. A failure leaves the step's suspects unsettled, and
  /// is thrown only after its writes are recorded.
  /// `held` bytes of the budget are taken by steps that wait.
  void analyze(Step& step, int64_t held = 0);

  /// Lets go of the oldest operands that it keeps, until `held` bytes fit beside the rest.
  void make_room(int64_t held) { taints_.trim(held); }

  // An op whose operands are untainted, and whose one output is in mid range with no zeros or
  // subnormals to explain, needs only begin().
  static bool untainted(const Storage& storage) {
    return !storage.tainted() && storage.unwritten <= 0 &&
           !(storage.stats && non_finite(*storage.stats) > 0);
  }
  [[nodiscard]] bool mid_range(const Stats& stats, const Limits& format) const {
    return non_finite(stats) == 0 && peak(stats) < format.max * settings_.near_miss;
  }
  void begin(int64_t serial) {
    taints_.cut_short = false;
    if (!taints_.empty()) retire_dead(serial);
  }

  [[nodiscard]] const TaintTable& taints() const { return taints_; }
  /// The program has returned tensors, or numbers that are Inf or NaN.
  void returned(bool tensors, bool non_finite_numbers) {
    taints_.results_known |= tensors;
    taints_.non_finite_returned |= non_finite_numbers;
  }

  /// For an op that threw, once all earlier steps are analyzed. Returns whether it found the cause.
  bool thrown(Step& step, std::string_view message);
  /// Settles what nothing has consumed. `cut_short` if the ops that would have never got to run.
  void finish(bool cut_short = false);

  /// `step` stands for all of an optimizer's.
  void judge_updates(const Step& step, const Updates& updates);
  void note_near_miss(Step& step, const Value& output, double largest, const Limits& format);
  /// An origin, with the operands' statistics in it.
  Provenance open(Step& step, const Value* output, Diagnosis diagnosis);

  OriginTable origins;

 private:
  void retire_dead(int64_t serial);
  void examine(const Context& context, const TaintedOperands& operands, std::span<Flow> flows);
  void examine_result(const Context& context, const TaintedOperand& operand);

  Settings settings_;
  Scanner& scanner_;
  ReplayBudget budget_;
  TaintTable taints_;
};

}  // namespace halfwatch::detail
