#pragma once

// What values can be, and how far they can be from their true values: the arithmetic that every
// OpModel is written in. Each result is a claim, which tests/properties/test_op_models.py tries to
// refute.

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "core/format.h"
#include "core/formula.h"

namespace halfwatch::detail {

/// By default, anything.
struct Range {
  [[nodiscard]] double peak() const { return std::max(-low, high); }
  /// No value, zero included, is smaller in magnitude.
  [[nodiscard]] double nearest() const {
    return std::max({low, -high, zero || cancels ? 0 : least});
  }

  double low = -HUGE_VAL;  // of the finite values that are no mask's
  double high = HUGE_VAL;
  double least = 0;       // no value lies between this and zero, unless terms cancel
  bool cancels = false;   // they may
  bool zero = true;       // a value may be zero though none do
  double zeros = 0;       // at least so many are exact zeros
  bool infinite = false;  // an operand or a literal brings an infinity
  bool pole = false;      // a zero may give one, in any precision

  bool mask = false;
  double mask_peak = 0;   // of a mask's finite values
  double mask_scale = 1;  // the least that a mask has been multiplied by

  // An element is off if it is not within rounding of its true value.
  double error = 0;                // none is further off than this
  double small = 0;                // nor off at all if it is larger than this
  double off = HUGE_VAL;           // so many are, at most
  double off_in_a_row = HUGE_VAL;  // and so many along the last dimension
};

Range point(double value);
Range whole_numbers(double low = -HUGE_VAL, double high = HUGE_VAL);
/// From -peak to peak, and as near to zero as can be.
Range within(double peak);

/// At least the format's next magnitude. Zero stays zero.
inline double just_above(double size, const Limits& format) {
  return size == 0 ? 0 : size * (1 + format.epsilon) + format.min_subnormal;
}
/// The largest magnitude that an element which is off can have, once it is stored in that format.
double largest_off(const Range& range, const Limits& format);

/// A literal that is put in places: a mask if it is huge and negative.
Range as_mask(const Range& literal);
/// With a mask's values as numbers like any others.
Range as_data(Range a);

Range either(const Range& a, const Range& b);
Range negated(Range a);
Range magnitude_of(Range a);
Range sum_of(const Range& a, const Range& b);
/// Of `count` terms like this one. With `once`, no element is in more than one of them.
Range summed(Range term, double count, bool once = false);
Range product_of(const Range& a, const Range& b);
Range square_of(const Range& a);
Range reciprocal_of(const Range& a);
Range greater_of(const Range& a, const Range& b);
Range lesser_of(const Range& a, const Range& b);
/// Of a function that is monotone, saturating or a wave.
Range curve_of(const Function& function, const Range& a);
Range comparison_of(const Range& a, const Range& b);
/// For a function with no rule for errors.
Range abrupt(Range result, std::initializer_list<Range> operands);

}  // namespace halfwatch::detail
