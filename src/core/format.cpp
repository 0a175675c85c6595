#include "core/format.h"

#include <bit>
#include <cmath>

#include "core/tally.h"

namespace halfwatch::detail {
namespace {

constexpr double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<uint64_t>(exponent + 1023) << 52U);
}

[[gnu::always_inline]] constexpr double value_of(const Encoding& e, uint64_t magnitude) {
  if (e.bytes == sizeof(double)) return std::bit_cast<double>(magnitude);
  if (e.mantissa_bits == 0) return power_of_two(static_cast<int>(magnitude) - 1 - e.bias);
  const uint64_t one = uint64_t{1} << e.mantissa_bits;
  const auto exponent = static_cast<int>(magnitude >> e.mantissa_bits);
  const uint64_t significand = exponent == 0 ? 2 * magnitude : one + (magnitude & (one - 1));
  return static_cast<double>(static_cast<int64_t>(significand)) *
         power_of_two(exponent - e.bias - e.mantissa_bits);
}

constexpr Limits limits_of(const Encoding& e, std::string_view name) {
  return {name, value_of(e, e.largest), value_of(e, uint64_t{1} << e.mantissa_bits), value_of(e, 1),
          power_of_two(-e.mantissa_bits)};
}

}  // namespace

constexpr std::array<Encoding, kFormats> kEncodingOf = [] {
  std::array<Encoding, kFormats> all{};
  for (size_t i = 0; i < all.size(); ++i) all[i] = encoding(static_cast<Format>(i));
  return all;
}();

constexpr std::array<Limits, kFormats> kLimitsOf = [] {
  std::array<Limits, kFormats> all{};
  for (size_t i = 0; i < all.size(); ++i) all[i] = limits_of(kEncodingOf[i], kFormatNames[i]);
  return all;
}();

const Limits* limits(std::string_view name) {
  for (const Limits& entry : kLimitsOf) {
    if (entry.name == name) return &entry;
  }
  return nullptr;
}

double decode(Format format, uint64_t magnitude) { return value_of(encoding(format), magnitude); }

Stats to_stats(const Tally& tally, Format format, int64_t count, int64_t repeat) {
  const Encoding& e = kEncodingOf[static_cast<size_t>(format)];
  Stats stats;
  stats.numel = count * repeat;
  stats.nan = static_cast<int64_t>(tally.nan) * repeat;
  stats.pos_inf = static_cast<int64_t>(tally.pos_inf) * repeat;
  stats.neg_inf = static_cast<int64_t>(tally.neg_inf) * repeat;
  stats.zeros = static_cast<int64_t>(tally.zeros) * repeat;
  if (tally.least_inverted != 0) {
    stats.min_abs = value_of(e, ~tally.least_inverted);
    // With nothing on one side of zero, the range ends at zero or at the value nearest to it.
    const bool zeros = tally.zeros != 0;
    stats.max = tally.positive != 0 ? value_of(e, tally.positive) : zeros ? 0 : -stats.min_abs;
    stats.min = tally.negative != 0 ? -value_of(e, tally.negative) : zeros ? 0 : stats.min_abs;
  } else if (tally.zeros != 0) {
    stats.min = stats.max = 0;
  }
  return stats;
}

}  // namespace halfwatch::detail

namespace halfwatch {

bool operator==(const Stats& a, const Stats& b) {
  const auto same = [](double x, double y) { return x == y || (std::isnan(x) && std::isnan(y)); };
  return a.numel == b.numel && a.nan == b.nan && a.pos_inf == b.pos_inf && a.neg_inf == b.neg_inf &&
         a.zeros == b.zeros && same(a.min, b.min) && same(a.max, b.max) &&
         same(a.min_abs, b.min_abs);
}

}  // namespace halfwatch
