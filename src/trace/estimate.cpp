#include "trace/estimate.h"

#include <algorithm>

#include "core/formula.h"
#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

/// Where zero times infinity is zero, since the infinity stands for a finite value.
double times(double a, double b) { return a == 0 || b == 0 ? 0 : a * b; }

void span(Estimate& estimate, std::initializer_list<double> ends) {
  const bool defined = std::ranges::none_of(ends, [](double x) { return std::isnan(x); });
  estimate.low = defined ? std::min(ends) : -HUGE_VAL;
  estimate.high = defined ? std::max(ends) : HUGE_VAL;
}

double nearest_to_zero(const Estimate& a) { return std::max({a.low, -a.high, 0.0}); }

Estimate of_number(double number) {
  const double finite = std::isfinite(number) ? number : 0;
  return {.low = finite,
          .high = finite,
          .least = finite != 0 ? std::abs(finite) : HUGE_VAL,
          .zero = number == 0,
          .mask = number <= -kMaskMagnitude || std::isinf(number),
          .infinite = std::isinf(number)};
}

Estimate of_whole_numbers(double low = -HUGE_VAL, double high = HUGE_VAL) {
  return {.low = low, .high = high, .least = 1};
}

Estimate of_operand(const Value& input, const Known& known) {
  Estimate result = input.dtype == at::kBool ? of_whole_numbers(0, 1) : of_whole_numbers();
  if (const Stats* stats = known.stats) {
    const bool any_finite = !std::isnan(stats->max);
    result = {.low = any_finite ? stats->min : 0,
              .high = any_finite ? stats->max : 0,
              .least = std::isnan(stats->min_abs) ? HUGE_VAL : stats->min_abs,
              .zero = stats->zeros > 0,
              .infinite = infinite(*stats) > 0};
  } else if (input.floating()) {
    const Limits& format = limits(input.dtype);
    result = {.low = -format.max, .high = format.max, .least = format.min_subnormal};
  }
  result.mask = input.storage->mask;
  result.error = known.error;
  result.zeros_only = known.zeros_only;
  return result;
}

/// One or the other.
Estimate either(const Estimate& a, const Estimate& b) {
  return {.low = std::min(a.low, b.low),
          .high = std::max(a.high, b.high),
          .least = std::min(a.least, b.least),
          .zero = a.zero || b.zero,
          .mask = a.mask || b.mask,
          .infinite = a.infinite || b.infinite,
          .error = std::max(a.error, b.error),
          .zeros_only = (a.error == 0 || a.zeros_only) && (b.error == 0 || b.zeros_only)};
}

Estimate negated(Estimate a) {
  span(a, {-a.low, -a.high});
  return a;
}

Estimate sum_of(const Estimate& a, const Estimate& b) {
  Estimate sum = either(a, b);
  span(sum, {a.low + b.low, a.high + b.high});
  // Beside a term that is never zero, a smaller sum is a cancellation.
  sum.least = std::max({sum.least, a.zero ? 0 : a.least, b.zero ? 0 : b.least});
  const bool shifted = (a.low == a.high || b.low == b.high) && nearest_to_zero(sum) == 0;
  sum.zero = (a.zero && b.zero) || shifted;
  // The tail of `1 + tanh(x)` is no chance, and goes down to the kernel's last bit.
  if (a.saturated || b.saturated) sum.least = limits(Format::fp32).epsilon / 2;
  sum.least = std::max(sum.least, nearest_to_zero(sum));
  sum.error = a.error + b.error;
  sum.zeros_only = false;
  return sum;
}

/// As in `(1 - keep) * -1e4`, or a mask that is scaled.
bool product_is_mask(const Estimate& a, const Estimate& b) {
  const bool flag = b.least >= 1 && (b.peak() <= 1 || std::isinf(b.peak()));
  const bool huge_literal = a.low == a.high && a.peak() >= kMaskMagnitude;
  return (huge_literal && flag) || (a.mask && (flag || a.infinite || b.low == b.high));
}

Estimate product_of(const Estimate& a, const Estimate& b) {
  Estimate product = either(a, b);
  span(product,
       {times(a.low, b.low), times(a.low, b.high), times(a.high, b.low), times(a.high, b.high)});
  if (&a == &b) product.low = times(nearest_to_zero(a), nearest_to_zero(a));
  const bool all_zeros = std::isinf(a.least) || std::isinf(b.least);
  product.least = all_zeros ? HUGE_VAL : a.least * b.least;
  product.mask = product_is_mask(a, b) || product_is_mask(b, a);
  product.error = times(a.error, b.peak() + b.error) + times(b.error, a.peak());
  return product;
}

Estimate reciprocal_of(const Estimate& a) {
  Estimate result{.least = a.peak() > 0 ? 1 / a.peak() : HUGE_VAL, .zero = a.infinite};
  const double nearest = nearest_to_zero(a);
  if (nearest > 0) span(result, {1 / a.low, 1 / a.high});
  if (a.error > 0)
    result.error = nearest > a.error ? a.error / (nearest * (nearest - a.error)) : HUGE_VAL;
  result.zeros_only = false;
  return result;
}

Estimate through_curve(const Function& function, const Estimate& a) {
  const auto f = [&](double x) { return function.apply(x, 0); };
  const bool keeps_zero = f(0) == 0;
  Estimate result{.infinite = a.infinite, .zeros_only = keeps_zero && a.zeros_only};
  span(result, {f(a.low), f(a.high)});
  if (function.shape == Function::Shape::wave) span(result, {-1, 1});
  if (keeps_zero) {
    result.least = std::abs(f(std::min(a.least, 0.5)));
    result.zero = a.zero;
  } else if ((function.traits & kPositive) != 0) {
    result.least = nearest_to_zero(result);
    result.zero = a.infinite;
  } else {  // it passes through zero, as log does at 1
    result.least = 1;
  }
  result.saturated = function.shape == Function::Shape::saturating;
  if (a.error == 0) return result;
  if (function.shape != Function::Shape::monotone) {
    result.error = kGentleSlope * a.error;
  } else if (function.name == "sqrt" && a.low < a.error) {
    result.error = std::sqrt(2 * a.error);
  } else {
    const double moved =
        std::abs(f(a.low - a.error) - f(a.low)) + std::abs(f(a.high + a.error) - f(a.high));
    result.error = std::isnan(moved) ? HUGE_VAL : moved;
  }
  return result;
}

/// For a function with no rule for errors.
Estimate abrupt(Estimate result, std::initializer_list<const Estimate*> operands) {
  if (std::ranges::any_of(operands, [](const Estimate* one) { return one->error > 0; })) {
    result.error = HUGE_VAL;
    result.zeros_only = false;
  }
  return result;
}

class Estimator {
 public:
  Estimator(const Step& step, c10::function_ref<Known(size_t)> known)
      : step_(step), formula_(*step.op->formula), known_(known) {
    found_.resize(formula_.instructions.size());
  }

  Estimate output() {
    Estimate result = of(formula_.result);
    if (const auto& scatter = formula_.scatter) {
      const Estimate old = operand(formula_.target);
      const double written_least = result.least;
      result = scatter->accumulates ? sum_of(old, summed(result, of(scatter->count).high))
                                    : either(old, result);
      result.least = written_least;
      result = abrupt(result, {&of(scatter->offset)});
    }
    result.narrowed = narrowed_;
    return result;
  }

 private:
  using Code = Instruction::Code;
  using Shape = Function::Shape;

  const Estimate& of(int32_t number) {
    std::optional<Estimate>& found = found_[number];
    if (!found) found = work_out(formula_.instructions[number]);
    return *found;
  }

  [[nodiscard]] Estimate operand(size_t argument) const {
    const auto* input = std::ranges::find(step_.inputs, argument, &Value::position);
    if (input == step_.inputs.end()) return of_number(0);  // it has no elements
    return of_operand(*input, known_(input - step_.inputs.begin()));
  }

  static Estimate summed(Estimate term, double count) {
    span(term, {times(term.low, count), times(term.high, count)});
    term.error = times(term.error, count);
    term.zeros_only = term.saturated = false;
    return term;
  }

  /// Offsets are worked out only if one of them may be wrong.
  bool integers_err() {
    if (!integers_err_) {
      integers_err_ = std::ranges::any_of(step_.inputs, [&](const Value& input) {
        return !input.floating() && known_(&input - step_.inputs.begin()).error > 0;
      });
    }
    return *integers_err_;
  }

  Estimate work_out(const Instruction& instruction) {
    const auto [first, second, third] = instruction.operands;
    switch (instruction.code) {
      case Code::constant:
        return of_number(instruction.constant);
      case Code::size:
        return of_number(step_.args[instruction.argument].toDouble());
      case Code::element:
      case Code::step:
        return of_whole_numbers(0);
      case Code::load:
        return integers_err() ? abrupt(operand(instruction.argument), {&of(first)})
                              : operand(instruction.argument);
      case Code::apply:
        return applied(instruction);
      case Code::where:
        return abrupt(either(of(second), of(third)), {&of(first)});
      case Code::reduce:
        return reduced(*instruction.function, of(first),
                       of(formula_.instructions[third].operands[0]).high);
      case Code::reorder:
        return abrupt({.least = of(first).least, .mask = of(first).mask}, {&of(first)});
      case Code::unknown:
        break;
    }
    Estimate result;
    for (size_t i = 0; i < instruction.value_operands(); ++i)
      result = abrupt(result, {&of(instruction.operands[i])});
    return result;
  }

  static Estimate reduced(const Function& function, Estimate term, double count) {
    if (function.shape == Shape::add) return summed(term, count);
    if (function.shape == Shape::multiply) return abrupt({}, {&term});
    term.zeros_only = false;
    return term;
  }

  Estimate applied(const Instruction& instruction) {
    const Function& function = *instruction.function;
    const int32_t first = instruction.operands[0];
    const int32_t second = instruction.operands[function.arity - 1];
    const Estimate& a = of(first);
    const Estimate& b = of(second);
    Estimate result = either(a, b);
    switch (function.shape) {
      case Shape::cast:
        narrowed_ |= !a.mask && a.peak() > limits(at::kHalf).max;
        return a;
      case Shape::negate:
        return negated(a);
      case Shape::magnitude:
        span(result, {nearest_to_zero(a), a.peak()});
        return result;
      case Shape::add:
        return sum_of(a, b);
      case Shape::subtract:
        return sum_of(a, negated(b));
      case Shape::multiply:
        return product_of(a, b);
      case Shape::divide:
        return product_of(a, reciprocal_of(b));
      case Shape::lesser:
        span(result, {std::min(a.low, b.low), std::min(a.high, b.high)});
        result.mask =
            (a.mask && (a.low < 0 || a.infinite)) || (b.mask && (b.low < 0 || b.infinite));
        result.zeros_only = false;
        return result;
      case Shape::greater:
        span(result, {std::max(a.low, b.low), std::max(a.high, b.high)});
        // A literal here is a clamp's limit.
        result.mask = (a.mask && !formula_.instructions[first].literal) ||
                      (b.mask && !formula_.instructions[second].literal);
        result.zeros_only &= b.peak() == 0;
        return result;
      case Shape::monotone:
      case Shape::saturating:
      case Shape::wave:
        return through_curve(function, a);
      case Shape::test:
        if ((function.traits & kTestsFinite) != 0 && std::isfinite(a.error))
          return of_whole_numbers(0, 1);
        return abrupt(of_whole_numbers(0, 1), {&a, &b});
      case Shape::whole:
        return abrupt(of_whole_numbers(), {&a, &b});
      case Shape::other:
        break;
    }
    const bool power = (function.traits & kGrows) != 0;
    return abrupt({.least = power ? 0 : result.least}, {&a, &b});
  }

  const Step& step_;
  const Formula& formula_;
  c10::function_ref<Known(size_t)> known_;
  std::vector<std::optional<Estimate>> found_;
  std::optional<bool> integers_err_;
  bool narrowed_ = false;
};

}  // namespace

Estimate estimate(const Step& step, c10::function_ref<Known(size_t)> known) {
  return Estimator(step, known).output();
}

Estimate estimate(const Step& step) {
  return estimate(step, [&](size_t i) { return Known{step.inputs[i].known()}; });
}

}  // namespace halfwatch::detail
