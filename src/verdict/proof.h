#pragma once

#include <optional>

#include "core/diagnosis.h"
#include "core/thresholds.h"
#include "ops/op.h"
#include "verdict/elements.h"

namespace halfwatch::detail {

/// All that the verdict takes on trust. docs/findings.md has the same list, and a test compares.
enum class Assumption : uint8_t {
  cancellation,
  wide_inside,
  sealed_kernel,
  small_in_its_row,
  missing_value,
  step_is_skipped,
  not_a_result,
};

/// The only way to clear a suspect, or to raise none for an Inf, a NaN or a zero. Each factory is
/// given the evidence, and makes nothing if that falls short.
class Proof {
 public:
  static std::optional<Proof> by_bound(double most, double allowed) {
    return made_if(most <= allowed, Evidence::bound);
  }
  /// `worst` is the most harm that a bound leaves room for, or that a replay has found.
  static std::optional<Proof> by_bound(Harm worst) {
    return made_if(worst == Harm::none, Evidence::bound);
  }
  static std::optional<Proof> by_replay(Harm worst) {
    return made_if(worst == Harm::none, Evidence::replay);
  }
  /// For a mask that has been multiplied by `scale` since it overflowed.
  static std::optional<Proof> by_mask(double scale) {
    return made_if(scale >= kMaskFades, Evidence::mask);
  }
  /// Of what was left out or overwritten, so many elements `remain`.
  static std::optional<Proof> by_absence(int64_t remain) {
    return made_if(remain == 0, Evidence::bound);
  }
  static std::optional<Proof> overwritten(const Extent& write) {
    return made_if(write.whole, Evidence::bound);
  }
  static Proof assumed(Assumption /*which*/) { return Proof(Evidence::bound); }

  [[nodiscard]] Evidence evidence() const { return evidence_; }

 private:
  explicit Proof(Evidence evidence) : evidence_(evidence) {}
  static std::optional<Proof> made_if(bool holds, Evidence evidence) {
    return holds ? std::optional(Proof(evidence)) : std::nullopt;
  }

  Evidence evidence_;
};

}  // namespace halfwatch::detail
