#pragma once

// Questions that are asked of Stats all over.

#include <halfwatch/stats.h>

#include <algorithm>
#include <cmath>

namespace halfwatch::detail {

inline int64_t infinite(const Stats& s) { return s.pos_inf + s.neg_inf; }
inline int64_t non_finite(const Stats& s) { return s.nan + infinite(s); }
inline bool only_neg_inf(const Stats& s) { return s.neg_inf > 0 && s.nan + s.pos_inf == 0; }
inline bool all_zero(const Stats& s) { return s.numel > 0 && s.zeros == s.numel; }

/// The largest finite magnitude, or 0.
inline double peak(const Stats& s) { return std::isnan(s.max) ? 0 : std::max(s.max, -s.min); }

inline double share(int64_t count, const Stats& s) {
  return s.numel == 0 ? 0 : static_cast<double>(count) / static_cast<double>(s.numel);
}

inline void accumulate(Stats& into, const Stats& other) {
  into.numel += other.numel;
  into.nan += other.nan;
  into.pos_inf += other.pos_inf;
  into.neg_inf += other.neg_inf;
  into.zeros += other.zeros;
  into.min = std::fmin(into.min, other.min);
  into.max = std::fmax(into.max, other.max);
  into.min_abs = std::fmin(into.min_abs, other.min_abs);
}

}  // namespace halfwatch::detail
