#pragma once

// What an op itself may have done to its output, from statistics and from its model.

#include "verdict/observed.h"
#include "verdict/proof.h"

namespace halfwatch::detail {

/// The parts of Setting are for the replay that tells.
struct Signs : Setting {
  [[nodiscard]] bool need_replay() const { return non_finite || saturates || inside; }

  bool non_finite = false;  // Inf or NaN that no bound explains
  bool pole = false;        // Inf that a bound puts down to zeros that were there
  bool impossible_draw = false;
  bool clips = false;                    // it clamps at the limit of `format`, which is not its own
  std::optional<double> flushed_scalar;  // a scalar that is zero in the output's format
};

/// Takes a few scans, and for an fp16 op that has no model a run in fp32.
class Detector {
 public:
  /// Without `shortcuts`, nothing stands in for a replay that can be had.
  Detector(const Observed& observed, bool shortcuts, int64_t budget)
      : observed_(observed), step_(observed.step), shortcuts_(shortcuts), budget_(budget) {}

  Signs detect(const Value& output);

 private:
  [[nodiscard]] bool may_skip_replay() const { return shortcuts_ || !step_.replayable(); }
  void detect_limit(const ObservedCall& call, const Value& output, Signs& signs) const;
  [[nodiscard]] std::optional<Proof> no_flush(const ObservedCall& call, const Value& output,
                                              Signs& signs) const;
  std::optional<Proof> sound_inside(const ObservedCall& call, const Value& output, Signs& signs);
  void set_noise(Signs& signs) const;

  const Observed& observed_;
  Step& step_;
  bool shortcuts_;
  int64_t budget_;
  std::optional<std::vector<bool>> fails_in_fp16_;  // one run serves all outputs
};

/// Whether the finite operands give results that fit, so that the output's Inf and NaN were
/// brought by an operand or a literal, or are a pole's or a mask's.
std::optional<Proof> no_new_overflow(const Step& step, const Value& output, const Range& range);

/// Why an op gave Inf or NaN that no operand is to blame for. Unless it was `replayed` and did the
/// same in fp64, that may be an overflow. `op` is the step's, or the one at fault inside it.
Cause classify_singularity(const Observed& observed, const Op& op, const Value& output,
                           bool replayed);

/// Before an in-place op: whether the records leave room for a result out of range.
bool can_leave_range(Step& step);

}  // namespace halfwatch::detail
