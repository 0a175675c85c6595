#pragma once

// Tries each change that a fix line could name, on a few parts of an op that a suspect has hit.
// All of it needs a NoHookGuard.

#include <span>

#include "shadow/replayer.h"

namespace halfwatch::detail {

/// Of one op on a trail, with true values as its operands.
struct Trial {
  bool fits = false;  // its true result fits the format that it has
  bool as_is = true;  // it is right in that format
  bool fp32 = false;
  bool bf16 = false;
  bool rescalable = false;
  bool any_constant = false;  // it gives the same whatever the suspect values are
  // At the origin.
  double constant = 0;
  double loss_scale = 0;
};

/// The element of an output that has the largest true value among the most harmed.
struct Sample {
  int64_t part = 0;
  int64_t index = 0;   // in the part
  int64_t offset = 0;  // in the storage
  double size = -1;    // of its true value
};

/// From the size alone, which is enough for a flush that has done no harm so far.
/// For an `overflow`, no value is too small to fit.
Trial trial_by_size(const Value& output, const Sample& sample, bool overflow);

/// `own` if the op is the origin. The replayer is of no use for a run afterwards.
Trial try_fixes(Replayer& replayer, const Step& step, const Value& output, const Sample& sample,
                std::vector<int64_t> parts, Replayer::Correct correct, const Diagnosis& origin,
                bool own);

/// A finite value that leaves the part finite if it takes the place of each infinity, or else 0.
double try_finite_mask(Replayer& replayer, const Step& step, const Value& output, int64_t part);

/// The origin's trial comes first. An op that has not been tried has none.
Tried summary_of(std::span<const std::optional<Trial>> trials);

}  // namespace halfwatch::detail
