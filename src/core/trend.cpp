#include "core/trend.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/thresholds.h"

namespace halfwatch::detail {
namespace {

using Readings = std::span<const Reading>;

/// A runaway multiplies a value in each step. A steady push, as Adam gives, adds to it.
enum class Climb : uint8_t { multiplies, adds };

/// On the scale on which such a climb is a line, and reaches the limit at 0.
double height_of(Climb climb, double headroom) {
  return climb == Climb::multiplies ? -headroom : std::exp2(-headroom) - 1;
}

double headroom_at(Climb climb, double height) {
  return climb == Climb::multiplies ? -height : -std::log2(std::max(height + 1, 1e-300));
}

/// By least squares.
struct ClimbLine {
  ClimbLine(Climb climb, Readings readings) : climb(climb) {
    const auto count = static_cast<double>(readings.size());
    for (const Reading& one : readings) {
      step += static_cast<double>(one.step) / count;
      height += height_of(climb, one.headroom) / count;
    }
    double spread = 0;
    for (const Reading& one : readings) {
      const double from_middle = static_cast<double>(one.step) - step;
      spread += from_middle * from_middle;
      slope += from_middle * (height_of(climb, one.headroom) - height);
    }
    slope /= spread;
    for (const Reading& one : readings) {
      slope_error += std::pow(height_of(climb, one.headroom) - at(one.step), 2);
      misfit += std::pow(one.headroom - headroom_at(climb, at(one.step)), 2);
    }
    slope_error = std::sqrt(slope_error / std::max(count - 2, 1.0) / spread);
  }

  [[nodiscard]] double at(int64_t when) const {
    return height + slope * (static_cast<double>(when) - step);
  }

  Climb climb;
  double step = 0;  // a point on it
  double height = 0;
  double slope = 0;
  double slope_error = 0;
  double misfit = 0;  // in bits, squared
};

/// The least headroom in stretches of one length. Old readings stand for many steps each, and would
/// seem lower than the latest for that alone.
std::vector<Reading> evenly(Readings readings) {
  int64_t length = 1;
  for (size_t i = 1; i < readings.size(); ++i)
    length = std::max(length, readings[i].step - readings[i - 1].step);
  const auto stretch = [&](const Reading& one) {
    return (readings.back().step - one.step) / length;
  };
  std::vector<Reading> even;
  for (const Reading& one : readings) {
    if (even.empty() || stretch(even.back()) != stretch(one)) even.push_back(one);
    even.back() = {one.step, std::min(one.headroom, even.back().headroom)};
  }
  return even;
}

/// In steps from the last reading.
std::optional<double> steps_to_go(Readings readings) {
  if (readings.size() < kFewestReadings) return std::nullopt;
  const ClimbLine line =
      std::ranges::min({ClimbLine(Climb::multiplies, readings), ClimbLine(Climb::adds, readings)},
                       {}, &ClimbLine::misfit);
  const int64_t first = readings.front().step;
  const int64_t last = readings.back().step;
  const double lost =
      headroom_at(line.climb, line.at(first)) - headroom_at(line.climb, line.at(last));
  if (!(line.slope > kSureClimb * line.slope_error) || lost < kLeastClimb) return std::nullopt;
  if (readings.back().headroom > kNearLimit && lost < kRunaway) return std::nullopt;
  // Neither one jump, nor a climb that has levelled off, nor one that began halfway.
  const size_t half = readings.size() / 2 + 1;
  for (const Readings part : {readings.first(half), readings.last(half)}) {
    const double ratio = ClimbLine(line.climb, part).slope / line.slope;
    if (ratio < 1 / kSteadyClimb || ratio > kSteadyClimb) return std::nullopt;
  }
  // The loudest batches get there first.
  double above = 0;
  for (const Reading& one : readings.last(half))
    above = std::max(above, height_of(line.climb, one.headroom) - line.at(one.step));
  const double to_go = -(line.at(last) + above) / line.slope;
  if (to_go > kFurthestForecast * static_cast<double>(last - first)) return std::nullopt;
  return to_go;
}

}  // namespace

std::optional<int64_t> foresee_overflow(Readings readings) {
  if (readings.empty()) return std::nullopt;
  // Most ops of a model have lost next to nothing.
  const auto [least, most] = std::ranges::minmax(readings, {}, &Reading::headroom);
  if (most.headroom - least.headroom < kLeastClimb) return std::nullopt;
  for (size_t count = readings.size(); count >= kFewestReadings; count = count * 3 / 4) {
    if (const auto to_go = steps_to_go(evenly(readings.last(count))))
      return readings.back().step + static_cast<int64_t>(std::ceil(std::max(*to_go, 1.0)));
  }
  return std::nullopt;
}

}  // namespace halfwatch::detail
