#pragma once

namespace halfwatch::detail {

/// What an op, or a function in a fused kernel, does with an Inf or NaN in one operand. With no
/// flag it may do anything, and may hide it.
struct Handling {
  static constexpr unsigned shows = 1U << 0U;   // it makes Inf or NaN of all that reads it
  static constexpr unsigned copies = 1U << 1U;  // it is copied or left out, and never computed with
  static constexpr unsigned absorbs = 1U << 2U;     // a finite result for Inf is the right limit
  static constexpr unsigned clamps = 1U << 3U;      // it is replaced by a limit
  static constexpr unsigned cleans_nan = 1U << 4U;  // NaN counts as missing, on purpose
  static constexpr unsigned tests = 1U << 5U;       // it is told from a number, as by isnan
  static constexpr unsigned pole =
      1U << 6U;  // Inf gives zero, and some finite value gives Inf in any precision
  static constexpr unsigned grows =
      1U << 7U;  // a finite value can take the result past even fp64's range
  static constexpr unsigned takes_mask = 1U << 8U;  // -Inf means "masked" here
  static constexpr unsigned mixes_mask = 1U << 9U;  // a mask is a number here, and none comes out
  static constexpr unsigned limit = 1U << 10U;      // the operand is a clamp's limit
  static constexpr unsigned skips = 1U << 11U;      // it shows, unless it is left out
  static constexpr unsigned ranks = 1U << 12U;      // its value decides whether it is left out
  static constexpr unsigned of_gradient = shows | absorbs | takes_mask;

  [[nodiscard]] constexpr bool any(unsigned of) const { return (flags & of) != 0; }

  unsigned flags = 0;
};

}  // namespace halfwatch::detail
