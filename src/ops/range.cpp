#include "ops/range.h"

#include "core/thresholds.h"

namespace halfwatch::detail {
namespace {

/// Where zero times infinity is zero, since the infinity stands for a finite value.
double times(double a, double b) { return a == 0 || b == 0 ? 0 : a * b; }

void span(Range& range, std::initializer_list<double> ends) {
  const bool defined = std::ranges::none_of(ends, [](double x) { return std::isnan(x); });
  range.low = defined ? std::min(ends) : -HUGE_VAL;
  range.high = defined ? std::max(ends) : HUGE_VAL;
}

/// `size` if the operand has elements that are off.
double if_off(const Range& operand, double size) { return operand.error > 0 ? size : 0; }

bool is_flag(const Range& a) { return a.least >= 1 && (a.peak() <= 1 || std::isinf(a.peak())); }

/// As in `(1 - keep) * -1e4`, or `* 1e4` for a mask that is subtracted.
bool makes_mask(const Range& literal, const Range& flag) {
  return literal.low == literal.high && literal.peak() >= kMaskMagnitude && is_flag(flag) &&
         (literal.low < 0 || (flag.zero && literal.low <= limits(Format::fp16).max));
}

/// Multiplied by data, a huge number is just a huge number. A temperature leaves it a mask.
bool scales_mask(const Range& a, const Range& factor) {
  return a.mask && !factor.mask &&
         (is_flag(factor) || (factor.low >= 0 && factor.high <= kLargestMaskFactor));
}

Range plain_product(const Range& a, const Range& b) {
  Range product = either(a, b);
  span(product,
       {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  const bool all_zeros = std::isinf(a.least) || std::isinf(b.least);
  product.least = all_zeros ? HUGE_VAL : a.least * b.least;
  const auto size = [](const Range& x) { return x.infinite || x.pole ? HUGE_VAL : x.peak(); };
  product.error = times(a.error, size(b) + b.error) + times(b.error, size(a));
  product.small = std::max(if_off(a, times(a.small, size(b))), if_off(b, times(b.small, size(a))));
  return product;
}

/// How far a function moves where its operand is off, if it is steepest at an end of any stretch.
double steepest_move(const Function& function, const Range& a) {
  const auto f = [&](double x) { return function.apply(x, 0); };
  const double low = std::max(a.low, -a.small);
  const double high = std::min(a.high, a.small);
  if (function.name == "sqrt") return std::sqrt(a.error);
  const double moved = std::abs(f(low - a.error) - f(low)) + std::abs(f(high + a.error) - f(high));
  return std::isnan(moved) ? HUGE_VAL : moved;
}

}  // namespace

Range point(double value) {
  const double finite = std::isfinite(value) ? value : 0;
  return {.low = finite,
          .high = finite,
          .least = finite != 0 ? std::abs(finite) : HUGE_VAL,
          .zero = value == 0,
          .infinite = std::isinf(value),
          .mask = std::isinf(value)};
}

Range whole_numbers(double low, double high) { return {.low = low, .high = high, .least = 1}; }

Range within(double peak) { return {.low = -peak, .high = peak}; }

double largest_off(const Range& range, const Limits& format) {
  return std::min(just_above(range.small, format), range.error / kNegligible + range.error);
}

Range as_mask(const Range& literal) {
  if (literal.high > -kMaskMagnitude) return literal;
  return {.low = 0, .high = 0, .least = -literal.high, .mask = true, .mask_peak = -literal.low};
}

Range as_data(Range a) {
  if (a.mask_peak > 0) span(a, {a.low, a.high, -a.mask_peak, a.mask_peak});
  a.mask_peak = 0;
  a.mask &= a.infinite;
  return a;
}

Range either(const Range& a, const Range& b) {
  return {.low = std::min(a.low, b.low),
          .high = std::max(a.high, b.high),
          .least = std::min(a.least, b.least),
          .cancels = a.cancels || b.cancels,
          .zero = a.zero || b.zero,
          .infinite = a.infinite || b.infinite,
          .pole = a.pole || b.pole,
          .mask = a.mask || b.mask,
          .mask_peak = std::max(a.mask_peak, b.mask_peak),
          .mask_scale = std::min(a.mask_scale, b.mask_scale),
          .error = std::max(a.error, b.error),
          .small = std::max(a.small, b.small)};
}

Range negated(Range a) {
  span(a, {-a.low, -a.high});
  return a;
}

Range magnitude_of(Range a) {
  span(a, {std::max({a.low, -a.high, 0.0}), a.peak()});
  return a;
}

Range sum_of(const Range& a, const Range& b) {
  Range sum = either(a, b);
  span(sum, {a.low + b.low, a.high + b.high});
  sum.cancels |= (a.low < 0 && b.high > 0) || (a.high > 0 && b.low < 0);
  // Beside a term that is never zero, a smaller sum is a cancellation.
  sum.least = std::max({sum.least, a.zero || a.infinite ? 0 : a.least,
                        b.zero || b.infinite ? 0 : b.least, sum.low, -sum.high});
  const bool shifted = (a.low == a.high || b.low == b.high) && sum.low <= 0 && sum.high >= 0;
  sum.zero = (a.zero && b.zero) || shifted;
  if (sum.mask_peak > 0)
    sum.mask_peak = std::max(a.mask_peak, a.peak()) + std::max(b.mask_peak, b.peak());
  sum.error = a.error + b.error;
  sum.small = std::max(if_off(a, a.small + b.peak()), if_off(b, b.small + a.peak()));
  return sum;
}

Range summed(Range term, double count, bool once) {
  Range sum = either(term, term);
  span(sum, {term.low, term.high, times(term.low, count), times(term.high, count)});
  sum.cancels |= term.low < 0 && term.high > 0;
  if (term.mask_peak > 0) sum.mask_peak = std::max(term.mask_peak, term.peak()) * count;
  sum.error = times(term.error, once ? std::min(count, term.off) : count);
  sum.small = if_off(sum, HUGE_VAL);
  return sum;
}

Range product_of(const Range& a, const Range& b) {
  if (makes_mask(b, a) || scales_mask(b, a)) {
    if (!makes_mask(a, b) && !scales_mask(a, b)) return product_of(b, a);
  }
  if (makes_mask(a, b)) {
    Range mask = as_mask(point(-a.peak()));
    mask.infinite = b.infinite;
    return abrupt(mask, {a, b});
  }
  const bool stays = scales_mask(a, b);
  Range product = plain_product(stays ? a : as_data(a), as_data(b));
  if (stays) product.mask_peak = times(a.mask_peak, b.peak());
  product.mask_scale = a.mask ? a.mask_scale * b.least : b.mask ? b.mask_scale * a.least : 1;
  return product;
}

Range square_of(const Range& a) {
  const Range size = magnitude_of(as_data(a));
  Range square = plain_product(size, size);
  square.error = a.error * (2 * std::min(a.small, size.high) + a.error);
  square.small = a.small * a.small;
  return square;
}

Range reciprocal_of(const Range& divisor) {
  const Range a = as_data(divisor);
  Range result = within(a.cancels ? HUGE_VAL : 1 / a.least);
  if (a.low > 0 || a.high < 0) span(result, {1 / a.low, 1 / a.high});
  if (a.infinite) span(result, {result.low, result.high, 0});
  if (a.low >= 0) result.low = std::max(result.low, 0.0);
  result.least = a.peak() > 0 ? 1 / a.peak() : HUGE_VAL;
  result.zero = a.infinite || a.pole;
  result.pole = a.zero;
  const double nearest = a.nearest();
  result.error =
      if_off(a, nearest > a.error ? a.error / (nearest * (nearest - a.error)) : HUGE_VAL);
  result.small = if_off(a, HUGE_VAL);
  return result;
}

Range greater_of(const Range& a, const Range& b) {
  // A limit as low as a mask leaves it one.
  Range result = either(a, a.mask ? as_mask(b) : b);
  if (!result.infinite && !result.pole && !result.mask) result.low = std::max(a.low, b.low);
  if (a.peak() > 0 && b.peak() > 0) result.small += result.error;
  return result;
}

Range lesser_of(const Range& a, const Range& b) {
  return negated(greater_of(negated(a), negated(b)));
}

Range curve_of(const Function& function, const Range& operand) {
  const auto f = [&](double x) { return function.apply(x, 0); };
  const Range a = as_data(operand);
  const bool endless = a.infinite || a.pole;
  Range result{.pole = a.zero && std::isinf(f(0))};
  const bool skips_zero = result.pole && a.low == 0 && !a.cancels && a.least <= a.high;
  span(result, {f(endless      ? -HUGE_VAL
                  : skips_zero ? a.least
                               : a.low),
                f(endless ? HUGE_VAL : a.high)});
  if (function.shape == Function::Shape::wave) span(result, {-1, 1});
  if (f(0) == 0) {
    const double near = std::min(a.least, 0.5);
    result.least = std::fmin(std::abs(f(near)), std::abs(f(-near)));
    result.zero = a.zero;
    result.cancels = a.cancels || function.shape == Function::Shape::wave;
  } else if (function.positive) {
    result.least = std::max(std::fmin(f(a.low), f(a.high)), 0.0);
    result.zero = endless;
  } else {  // it passes through zero, as log does at 1
    result.least = 1;
    result.cancels = true;
  }
  const bool steep = function.shape == Function::Shape::monotone;
  result.error = if_off(a, steep ? steepest_move(function, a) : kLipschitzBound * a.error);
  const double reach = std::fmax(std::abs(f(a.small)), std::abs(f(-a.small)));
  result.small = if_off(a, f(0) == 0 && a.small < 1 ? reach : HUGE_VAL);
  return result;
}

Range comparison_of(const Range& a, const Range& b) {
  const auto decided = [](const Range& one, const Range& other) {
    return one.error == 0 || other.nearest() > one.small + one.error + other.error;
  };
  return decided(a, b) && decided(b, a) ? whole_numbers(0, 1) : abrupt(whole_numbers(0, 1), {a, b});
}

Range abrupt(Range result, std::initializer_list<Range> operands) {
  if (std::ranges::any_of(operands, [](const Range& one) { return one.error > 0; }))
    result.error = result.small = HUGE_VAL;
  return result;
}

}  // namespace halfwatch::detail
