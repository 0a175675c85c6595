// A fused kernel's Formula, run on ranges.

#include "core/thresholds.h"
#include "ops/model.h"

namespace halfwatch::detail {
namespace {

class Estimator {
 public:
  explicit Estimator(const OpCall& call)
      : call_(call), formula_(*call.op.formula), found_(formula_.instructions.size()) {}

  Range output() {
    const Range written = of(formula_.result);
    if (!formula_.scatter) return either(written, written);
    const auto [count, offset, accumulates] = *formula_.scatter;
    const Range old = call_.at(formula_.target);
    Range result =
        accumulates ? sum_of(old, summed(written, of(count).high)) : either(old, written);
    // What is not written is as it was.
    result.least = written.least;
    result.zeros = std::max(old.zeros - of(count).high, 0.0);
    return abrupt(result, {of(offset)});
  }

  /// Whether a value that may not fit was cast to a narrow format on the way.
  bool narrowed = false;
  /// The least that a mask was multiplied by, also if it was absorbed afterwards.
  double mask_scale = 1;

 private:
  using Code = Instruction::Code;
  using Shape = Function::Shape;

  const Range& of(int32_t number) {
    std::optional<Range>& found = found_[number];
    if (!found) found = work_out(formula_.instructions[number]);
    mask_scale = std::min(mask_scale, found->mask_scale);
    return *found;
  }

  Range placed(int32_t number) {
    return formula_.instructions[number].literal ? as_mask(of(number)) : of(number);
  }

  /// Offsets are worked out only if one of them may be wrong.
  [[nodiscard]] bool integers_err() const {
    for (size_t i = 0; i < call_.errors.size(); ++i) {
      if (!call_.inputs[i]->floating() && call_.errors[i].error > 0) return true;
    }
    return false;
  }

  Range work_out(const Instruction& instruction) {
    const auto [first, second, third] = instruction.operands;
    switch (instruction.code) {
      case Code::constant:
        return point(instruction.constant);
      case Code::size:
        return call_.at(instruction.argument);
      case Code::element:
      case Code::step:
        return whole_numbers(0);
      case Code::load:
        return abrupt(call_.at(instruction.argument), {integers_err() ? of(first) : Range()});
      case Code::apply:
        return applied(instruction);
      case Code::where:
        return abrupt(either(placed(second), placed(third)), {of(first)});
      case Code::reduce:
        return reduced(*instruction.function, of(first),
                       of(formula_.instructions[third].operands[0]).high);
      case Code::reorder:
        return abrupt({.least = of(first).least, .mask = of(first).mask}, {of(first)});
      case Code::unknown:
        break;
    }
    Range result;
    for (size_t i = 0; i < instruction.value_operands(); ++i)
      result = abrupt(result, {of(instruction.operands[i])});
    return result;
  }

  static Range reduced(const Function& function, const Range& term, double count) {
    if (function.shape == Shape::add) return summed(term, count);
    return function.shape == Shape::multiply ? abrupt({}, {term}) : summed(term, 1);
  }

  /// The tail of `1 + tanh(x)` is no chance, and goes down to the kernel's last bit.
  Range with_tail(Range sum, const Instruction& instruction) const {
    for (const int32_t operand : {instruction.operands[0], instruction.operands[1]}) {
      const Function* function = formula_.instructions[operand].function;
      if (function != nullptr && function->shape == Shape::saturating)
        sum.least = std::max({limits(Format::fp32).epsilon / 2, sum.low, -sum.high});
    }
    return sum;
  }

  Range applied(const Instruction& instruction) {
    const Function& function = *instruction.function;
    const int32_t first = instruction.operands[0];
    const int32_t second = instruction.operands[function.arity - 1];
    const Range& a = of(first);
    const Range& b = of(second);
    switch (function.shape) {
      case Shape::cast:
        narrowed |= a.peak() > limits(Format::fp16).max;
        return a;
      case Shape::negate:
        return negated(a);
      case Shape::magnitude:
        return magnitude_of(a);
      case Shape::add:
        return with_tail(sum_of(a, b), instruction);
      case Shape::subtract:
        return with_tail(sum_of(a, negated(b)), instruction);
      case Shape::multiply:
        return first == second ? square_of(a) : product_of(a, b);
      case Shape::divide:
        return product_of(a, reciprocal_of(b));
      case Shape::lesser:
        return lesser_of(a, b);
      case Shape::greater:
        return greater_of(a, b);
      case Shape::monotone:
      case Shape::saturating:
      case Shape::wave:
        return curve_of(function, a);
      case Shape::test:
        if (function.handling.any(Handling::tests) && std::isfinite(a.error))
          return whole_numbers(0, 1);
        return comparison_of(a, b);
      case Shape::whole:
        return abrupt(whole_numbers(), {a, b});
      case Shape::other:
        break;
    }
    const bool power = function.handling.any(Handling::grows);
    return abrupt({.least = power ? 0 : std::min(a.least, b.least), .cancels = true}, {a, b});
  }

  const OpCall& call_;
  const Formula& formula_;
  std::vector<std::optional<Range>> found_;
};

class Fused final : public OpModel {
  [[nodiscard]] Range output(const OpCall& call) const override {
    Estimator estimator(call);
    Range result = estimator.output();
    result.mask_scale = estimator.mask_scale;
    return call.op.formula->instructions[call.op.formula->result].literal ? as_mask(result)
                                                                          : result;
  }

  /// It computes in fp32, but for casts. Either kind of overflow hides only behind a division.
  [[nodiscard]] Inner inner(const OpCall& call) const override {
    if (call.output.dtype == at::kDouble) return Inner::fits;
    bool divides = false;
    for (size_t i = 0; i < call.inputs.size(); ++i) {
      if (!call.inputs[i]->floating() ||
          !call.op.formula->handling[call.inputs[i]->position].any(Handling::pole))
        continue;
      divides = true;
      const double peak = call.range(i).peak();
      if (peak > kSquaresOverflow && peak < kWideLimit) return Inner::may_overflow;
    }
    const int64_t row = call.output.shape.empty() ? 1 : call.output.shape.back();
    if (!divides || call.first_output.zeros < row) return Inner::fits;
    Estimator estimator(call);
    estimator.output();
    return estimator.narrowed ? Inner::may_overflow : Inner::fits;
  }

  [[nodiscard]] Handling handling(const Op& op, Arguments /*args*/,
                                  size_t position) const override {
    const Handling met = op.formula->handling[position];
    // Arithmetic keeps an Inf or NaN, so one that has gone was never loaded or was not chosen.
    return {met.flags | (met.any(Handling::absorbs) ? Handling::takes_mask : 0U) |
            (met.any(Handling::absorbs | Handling::pole) ? 0U : Handling::skips) |
            (op.formula->only_copies ? Handling::copies : 0U)};
  }

  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    Axes in_memory = axes_of(call.output, 0, call.output.rank());
    std::ranges::sort(in_memory, std::greater(),
                      [&](const Axis& axis) { return call.output.strides[axis.dim]; });
    Split split({in_memory, {}}, Split::Way::formula);
    split.inputs.resize(call.inputs.size());
    return split;
  }
};

}  // namespace

const OpModel& fused_model() {
  static const auto* const model = new Fused;
  return *model;
}

}  // namespace halfwatch::detail
