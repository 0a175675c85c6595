#pragma once

// Dense replays. They screen the elements of an output with tensor ops, and measure a bound. They
// accuse none: those that may be wrong are left to the rules in elements.h. A patch for each would
// cost about 70 ns.

#include "verdict/shadow_taint.h"

namespace halfwatch::detail {

struct Survey {
  Bound bound;
  Harm most = Harm::none;      // that an element may do
  std::vector<int64_t> worst;  // the offsets of those that seem to do most
  /// Of all the elements that may be off, if they are few and have true values.
  std::optional<Replayed> all{std::in_place};
  std::optional<Marks> marks;
  /// With those, the offset and value of the element that is furthest off.
  std::optional<std::pair<int64_t, double>> furthest;
};

/// For a matmul whose operands' bounds have been `carried`: whether to look at its rows now costs
/// less than to replay a few at a time for later ops. A backward pass asks for many.
bool is_best_surveyed_now(const ShadowTaint::DeferredReplay& how);

/// Whether a survey would be faster than patches, as it is from a suspect `one_in` so many
/// elements. If it has to find the `suspects` to tell, it leaves them there.
bool is_dense(ShadowTaint& taint, std::optional<Parts>& suspects, int64_t one_in = kDenseShare);

/// Absent if the op does not lend itself to one. Without `with_marks`, it still leaves them where
/// they cost little beside the replay that they spare its readers. Throws NoReplay, and needs a
/// NoHookGuard.
std::optional<Survey> survey(ShadowTaint& taint, const std::optional<Parts>& suspects,
                             bool with_marks);

/// Gives the taint the survey's marks, if it has any. No later replay will look behind them, so
/// that of the element which is furthest off first settles who is to blame, and tries fixes.
void leave_marks(ShadowTaint& taint, Survey& found);

}  // namespace halfwatch::detail
