#pragma once

// Statistics the plain way, one double at a time. Shares no code with the scans.

#include <halfwatch/stats.h>

#include <cmath>
#include <ostream>

namespace halfwatch {

inline void add_to_reference(Stats& stats, double x) {
  ++stats.numel;
  if (std::isnan(x)) {
    ++stats.nan;
  } else if (std::isinf(x)) {
    ++(x > 0 ? stats.pos_inf : stats.neg_inf);
  } else {
    stats.min = std::fmin(stats.min, x);
    stats.max = std::fmax(stats.max, x);
    stats.zeros += x == 0 ? 1 : 0;
    if (x != 0) stats.min_abs = std::fmin(stats.min_abs, std::abs(x));
  }
}

inline void PrintTo(const Stats& s, std::ostream* out) {
  *out << s.numel << " elements, " << s.nan << " NaN, " << s.pos_inf << " +Inf, " << s.neg_inf
       << " -Inf, " << s.zeros << " zeros, " << s.min << " .. " << s.max << ", least " << s.min_abs;
}

}  // namespace halfwatch
