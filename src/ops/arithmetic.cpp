// Pointwise sums and products, and the ops that are made of a few of them.

#include "core/thresholds.h"
#include "ops/table.h"

namespace halfwatch::detail {
namespace {

constexpr unsigned kKeepsInf = Handling::shows;
constexpr unsigned kShifts = Handling::shows | Handling::takes_mask;

Range times_alpha(const OpCall& call, size_t position) {
  const Range alpha = call.named("alpha", 1);
  return alpha.low == 1 ? call.at(position) : product_of(call.at(position), alpha);
}

Range add(const OpCall& call) { return sum_of(call.at(0), times_alpha(call, 1)); }
Range subtract(const OpCall& call) { return sum_of(call.at(0), negated(times_alpha(call, 1))); }
Range rsub(const OpCall& call) { return sum_of(call.at(1), negated(times_alpha(call, 0))); }
Range multiply(const OpCall& call) { return product_of(call.at(0), call.at(1)); }

Range divide(const OpCall& call) {
  const Range quotient = product_of(call.at(0), reciprocal_of(call.at(1)));
  const bool rounds = call.argument("rounding_mode").isString() || call.op.is(kNeedsDigits);
  return rounds ? abrupt(whole_numbers(), {quotient}) : quotient;
}

Range lerp(const OpCall& call) {
  const Range weight = call.at(2);
  const Range start = call.at(0);
  Range rest = sum_of(point(1), negated(weight));
  if (weight.low == weight.high && weight.error == 0) rest = point(1 - weight.low);
  return sum_of(product_of(as_data(start), rest), product_of(as_data(call.at(1)), weight));
}

/// The factor is a number, or for lists one for each item.
Range addcmul(const OpCall& call) {
  return sum_of(call.at(0), product_of(product_of(call.at(1), call.at(2)), call.at(3)));
}

Range addcdiv(const OpCall& call) {
  return sum_of(call.at(0),
                product_of(product_of(call.at(1), reciprocal_of(call.at(2))), call.at(3)));
}

Range power(const OpCall& call) {
  const Range base = call.at(0);
  const Range exponent = call.at(1);
  const double p = exponent.low == exponent.high && !exponent.infinite ? exponent.low : 0;
  Range result = abrupt({}, {base});
  if (p == 1) result = base;
  if (p == 2) result = square_of(base);
  if (p == 3) result = product_of(square_of(base), as_data(base));
  if (p == -1) result = reciprocal_of(base);
  if (std::abs(p) == 0.5) result = curve_of(*find_function(p > 0 ? "sqrt" : "rsqrt"), base);
  return abrupt(result, {exponent});
}

Range dropout(const OpCall& call) {
  const double p = call.named("p", 0).low;
  const double most = p < 1 ? 1 / (1 - p) : 1;
  return product_of(as_data(call.at(0)), {.low = 0, .high = most, .least = 1});
}

/// The gradient, times a slope that depends smoothly on the other operand.
Range scaled_gradient(const OpCall& call) {
  const Range gradient = as_data(call.at(0));
  const Range other = as_data(call.at(1));
  // tanh and sigmoid give their results, from which the slope is a parabola.
  const double size = call.op.find("output") ? std::max(other.peak() + other.error, 1.0) : 1;
  Range slope = within(2 * size * size);
  slope.error = 3 * size * other.error;
  slope.small = HUGE_VAL;
  return product_of(gradient, slope);
}

/// The gradient or zero, as the other operand lies on one side of a threshold or the other.
Range gated_gradient(const OpCall& call) {
  return abrupt(either(call.at(0), point(0)), {call.at(1)});
}

/// Its divisor, at that position, has a pole.
class Quotient final : public Kernel {
 public:
  Quotient(size_t divisor, Transfer transfer) : Kernel(kKeepsInf, transfer), divisor_(divisor) {}

  [[nodiscard]] Handling handling(const Op& /*op*/, Arguments /*args*/,
                                  size_t position) const override {
    return {position == divisor_ ? Handling::pole : kKeepsInf};
  }

 private:
  size_t divisor_;
};

class Power final : public Kernel {
 public:
  Power() : Kernel(0, power) {}

  [[nodiscard]] Handling handling(const Op& /*op*/, Arguments args,
                                  size_t /*position*/) const override {
    const auto positive = [&](size_t i) { return !args.empty() && number_in(args[i]) > 0; };
    return {Handling::grows | (positive(1) ? kKeepsInf : positive(0) ? 0U : Handling::pole)};
  }
};

}  // namespace

void add_arithmetic_family(OpTable& table) {
  constexpr uint64_t kSum = kAdds | kExact | kPointwise;
  constexpr uint64_t kFactors = kProduct | kPointwise;
  table.add("add", kSum, Kernel(kShifts, add));
  table.add("sub subtract", kSum, Kernel(kShifts, subtract));
  table.add("rsub", kSum, Kernel(kShifts, rsub));
  table.add("lerp", kPointwise, Kernel(kKeepsInf, lerp));
  table.add("addcmul", kPointwise, Kernel(Handling::shows, addcmul));
  table.add("addcdiv", kPointwise | kPole, Quotient(2, addcdiv));

  table.add("mul multiply", kFactors, Kernel(kKeepsInf, multiply));
  table.add("outer", kProduct, Kernel(kKeepsInf, multiply));
  table.add("div divide true_divide", kFactors | kDivides | kPole, Quotient(1, divide));
  table.add("floor_divide", kPointwise | kPole | kNeedsDigits, Quotient(1, divide));
  table.add("pow", kFactors | kPole, Power());
  table.add("float_power", kPointwise | kPole, Power());
  table.add("square", kFactors,
            Kernel(kKeepsInf, [](const OpCall& x) { return square_of(x.at(0)); }));
  table.add("reciprocal", kFactors | kPole,
            Kernel(Handling::pole | Handling::absorbs,
                   [](const OpCall& x) { return reciprocal_of(x.at(0)); }));

  table.add("polar", kPointwise | kNeedsDigits, Kernel(kKeepsInf, [](const OpCall& x) {
              return product_of(x.at(0), curve_of(*find_function("sin"), x.at(1)));
            }));

  table.add("dropout feature_dropout", kExact, Kernel(kKeepsInf, dropout));
  table.add("native_dropout_backward", kPointwise | kExact,
            Kernel(kKeepsInf, [](const OpCall& x) { return product_of(multiply(x), x.at(2)); }));
  table.add("gelu_backward silu_backward tanh_backward sigmoid_backward", kPointwise,
            Kernel(Handling::of_gradient, scaled_gradient));
  table.add("threshold_backward hardtanh_backward", kPointwise | kExact,
            Kernel(Handling::of_gradient, gated_gradient));
}

}  // namespace halfwatch::detail
