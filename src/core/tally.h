#pragma once

// The element and merge logic that the CPU scan and the CUDA kernels share.

#include <halfwatch/stats.h>

#include <cstdint>

#include "core/format.h"

namespace halfwatch::detail {

/// Statistics as integers: magnitudes order like their bit patterns. Every field merges by max or
/// by sum, so zeroed memory is an empty tally and GPU atomics can merge into one.
struct Tally {
  uint64_t positive;  // the largest finite magnitude on each side of zero
  uint64_t negative;
  uint64_t least_inverted;  // the complement of the smallest non-zero magnitude
  uint64_t nan;
  uint64_t pos_inf;
  uint64_t neg_inf;
  uint64_t zeros;
};

HALFWATCH_HD inline uint64_t larger(uint64_t a, uint64_t b) { return a > b ? a : b; }

HALFWATCH_HD inline void add_element(Tally& tally, const Encoding& e, uint64_t bits) {
  const bool negative = (bits & e.sign) != 0;
  // Without a mantissa there is no zero, so magnitudes count from 1.
  const uint64_t magnitude = e.mantissa_bits == 0 ? bits + 1 : bits & ~e.sign;
  if (magnitude > e.largest) {
    const bool inf = e.has_inf && magnitude == e.largest + 1;
    tally.nan += inf ? 0 : 1;
    tally.pos_inf += inf && !negative ? 1 : 0;
    tally.neg_inf += inf && negative ? 1 : 0;
  } else if (magnitude == 0) {
    const bool nan = e.minus_zero_nan && negative;
    tally.nan += nan ? 1 : 0;
    tally.zeros += nan ? 0 : 1;
  } else {
    tally.positive = larger(tally.positive, negative ? 0 : magnitude);
    tally.negative = larger(tally.negative, negative ? magnitude : 0);
    tally.least_inverted = larger(tally.least_inverted, ~magnitude);
  }
}

/// Adds what packed min/max found among finite elements: the largest pattern as a signed and as an
/// unsigned integer, and the smallest non-zero magnitude (0 for none).
HALFWATCH_HD inline void add_range(Tally& tally, const Encoding& e, uint64_t signed_max,
                                   uint64_t unsigned_max, uint64_t least) {
  if ((signed_max & e.sign) == 0) tally.positive = larger(tally.positive, signed_max);
  if ((unsigned_max & e.sign) != 0) tally.negative = larger(tally.negative, unsigned_max & ~e.sign);
  if (least != 0) tally.least_inverted = larger(tally.least_inverted, ~least);
}

HALFWATCH_HD inline void merge(Tally& into, const Tally& other) {
  into.positive = larger(into.positive, other.positive);
  into.negative = larger(into.negative, other.negative);
  into.least_inverted = larger(into.least_inverted, other.least_inverted);
  into.nan += other.nan;
  into.pos_inf += other.pos_inf;
  into.neg_inf += other.neg_inf;
  into.zeros += other.zeros;
}

/// Each of the `count` tallied elements is viewed `repeat` times.
Stats to_stats(const Tally& tally, Format format, int64_t count, int64_t repeat);

}  // namespace halfwatch::detail
