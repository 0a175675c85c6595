#include "verdict/elements.h"

#include <algorithm>
#include <cmath>

#include "core/thresholds.h"

namespace halfwatch::detail {
namespace {

double distance(double a, double b) {
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isfinite(a - b) ? std::abs(a - b) : HUGE_VAL;
}

/// The error that the operands brought. The op's own rounding is not held against them.
double inherited_error(const Element& e) {
  return std::min(distance(e.actual, e.truth), distance(e.wide, e.truth));
}

bool beyond(double error, double share, double truth) {
  return std::isinf(error) || error > share * std::abs(truth);
}

Fate classify_non_finite(const Element& e, const Setting& setting) {
  const bool changed = beyond(distance(e.wide, e.truth), kNegligible, e.truth);
  if (!std::isfinite(e.wide)) {
    if (changed) return Fate::inherited;
    return setting.grows && std::isinf(e.actual) ? Fate::overflowed : Fate::singular;
  }
  if (changed && std::abs(e.truth) <= setting.format->max) return Fate::inherited;
  return setting.masks_below && e.wide < *setting.masks_below ? Fate::sound : Fate::overflowed;
}

Fate classify_finite(const Element& e, const Setting& setting, RowPeak row_peak) {
  const Limits& format = *setting.format;
  const double size = std::abs(e.wide);
  if (setting.saturates && std::abs(e.actual) >= kAtLimit * format.max &&
      size > kSaturation * format.max && size > kSaturation * std::abs(e.actual))
    return Fate::overflowed;
  const double error = std::abs(e.actual - e.wide);
  if (setting.flushes && std::abs(e.actual) <= setting.coarse && size > setting.noise &&
      error <= flush_limit(format) && error > kNegligible * size)
    return Fate::flushed;
  if (!setting.inside || (e.actual != 0 && !setting.hides) || !(error > setting.kernel_noise))
    return Fate::sound;
  const bool large = error > std::max(kSurelyFits, format.min_normal);
  if (large || setting.hides) {
    if (error <= std::max(kTolerance * std::max(size, row_peak()), flush_limit(format)))
      return Fate::sound;
    return large && !setting.only_flushes_inside ? Fate::collapsed : Fate::flushed;
  }
  // With fp32's range it takes a square inside the kernel to flush a value. Else it is rounding.
  const bool square_flushes = setting.kernel_noise > 0 && size * size <= format.min_normal;
  return !has_wide_range(format) || square_flushes ? Fate::flushed : Fate::sound;
}

}  // namespace

Fate classify(const Element& e, const Setting& setting, RowPeak row_peak) {
  if (setting.format == nullptr) return inherited_error(e) > 0 ? Fate::inherited : Fate::sound;
  if (!std::isfinite(e.actual)) return classify_non_finite(e, setting);
  if (std::isnan(e.truth)) return Fate::sound;  // there is no true value to miss
  const double error = inherited_error(e);
  const bool inherits = beyond(error, kNegligible, e.truth);
  if (!inherits || std::abs(e.actual - e.wide) > std::abs(e.wide - e.truth)) {
    const Fate own = e.actual == e.truth ? Fate::sound : classify_finite(e, setting, row_peak);
    if (!inherits || own != Fate::sound) return own;
  }
  // In a weighted sum, a small element is no more exact than the others of its row.
  const bool drowned = setting.mixes && e.actual != 0 && error <= kNegligible * row_peak();
  return drowned ? Fate::sound : Fate::inherited;
}

Harm weigh(const Element& e, Fate fate, const Setting& setting, RowPeak row_peak) {
  if (fate == Fate::collapsed) return Harm::now;
  if (setting.format == nullptr || !std::isfinite(e.actual)) return Harm::as_result;
  const double error = fate == Fate::inherited ? inherited_error(e) : distance(e.actual, e.truth);
  const bool small = error <= std::max(setting.floor, error_floor(*setting.format));
  if (!beyond(error, kTolerance, e.truth) || (small && error <= kTolerance * setting.peak) ||
      error <= kTolerance * row_peak()) {
    return Harm::none;
  }
  // A score that is as low as a mask is judged by the softmax that reads it.
  const double lowest = -kAtLimit * setting.format->max;
  const bool masked = setting.mask && e.actual <= lowest && e.truth <= lowest;
  return small || masked || fate != Fate::inherited ? Harm::as_result : Harm::now;
}

}  // namespace halfwatch::detail
