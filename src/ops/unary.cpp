// Functions of one value, clamps, and draws.

#include <ATen/TensorOperators.h>

#include "core/thresholds.h"
#include "ops/table.h"

namespace halfwatch::detail {
namespace {

/// One of the functions that fused kernels have too.
class Curve final : public Kernel {
 public:
  explicit Curve(const Function& function) : Kernel(function.handling.flags), function_(function) {}

  [[nodiscard]] Range output(const OpCall& call) const override {
    return curve_of(function_, call.at(0));
  }

 private:
  const Function& function_;
};

/// It keeps zero, and its slope is at most kLipschitzBound times the product of its parameters.
Range activation(const OpCall& call) {
  double slope = kLipschitzBound;
  for (size_t i = 1; i < call.args.size(); ++i)
    slope *= call.op.parameters[i].number ? std::max(call.at(i).peak(), 1.0) : 1;
  // An infinity may come out as the least value that the function has.
  Range result = product_of(as_data(call.at(0)), within(slope));
  if (result.infinite) result = either(result, within(2 * slope));
  return result;
}

/// Its slope is at most 1, wherever it may lie.
Range softened(const OpCall& call) {
  const Range operand = call.at(0);
  const bool jumps = call.named("threshold", HUGE_VAL).least < 20;
  return abrupt({.error = operand.error, .small = HUGE_VAL}, {jumps ? operand : Range()});
}

Range stepped(const OpCall& call) {
  const Range x = call.at(0);
  const bool whole = call.named("decimals", 0).zero && call.op.parameters.size() <= 2;
  const bool drops_small =
      (call.op.short_name().starts_with("trunc") || call.op.short_name().starts_with("round")) &&
      x.small + x.error < 0.5;
  return whole && drops_small ? whole_numbers() : abrupt(whole ? whole_numbers() : Range(), {x});
}

Range clamp(const OpCall& call) {
  Range result = call.at(0);
  for (size_t i = 1; i < call.args.size(); ++i) {
    const std::string& name = call.op.parameters[i].name;
    // A limit that is not named for its side is a lower one of clamp_min, maximum and fmax.
    const bool raises = (call.op.name.find("clamp") == std::string::npos) ==
                        (call.op.name.find("max") != std::string::npos);
    const bool lower = name.starts_with("min") || (!name.starts_with("max") && raises);
    std::optional<Range> limit = call.op.parameters[i].read ? call.find(i) : std::nullopt;
    if (!limit || (limit->infinite && limit->peak() == 0 && !call.args[i].isTensor())) continue;
    result = lower ? greater_of(result, *limit) : lesser_of(result, *limit);
  }
  return result;
}

/// The limits are all its operands but the first.
class Clamp final : public Kernel {
 public:
  explicit Clamp(unsigned flags, Transfer transfer = clamp) : Kernel(flags, transfer) {}

  [[nodiscard]] Handling handling(const Op& op, Arguments args, size_t position) const override {
    return {Kernel::handling(op, args, position).flags | Handling::clamps |
            (position > 0 ? Handling::limit : 0U)};
  }
};

class NanToNum final : public Kernel {
 public:
  NanToNum() : Kernel(0) {}

  [[nodiscard]] Range output(const OpCall& call) const override {
    Range result = either(call.at(0), call.named("nan", 0));
    if (std::exchange(result.infinite, false)) result = either(result, {});
    return result;
  }

  [[nodiscard]] Handling handling(const Op& op, Arguments args, size_t position) const override {
    // To name a stand-in for Inf is to expect it. By default it is clipped to the format's limit.
    const auto named = [&](const char* name) {
      const std::optional<double> value = number_in(op.argument(args, name));
      return value && std::abs(*value) < kAtLimit * limits(Format::fp16).max;
    };
    return {Handling::clamps | Handling::cleans_nan | (position > 0 ? Handling::limit : 0U) |
            (named("posinf") || named("neginf") ? Handling::tests : 0U)};
  }
};

/// Inside, it divides the weights by exponential draws in their own dtype. If a draw is flushed,
/// 0 / 0 wins.
class Multinomial final : public OpModel {
  [[nodiscard]] bool drew_the_impossible(const OpCall& call) const override {
    if (call.inputs.empty() || call.inputs[0]->dtype != at::kHalf) return false;
    const at::Tensor weights = call.elements(*call.inputs[0]);
    const at::Tensor drawn = call.elements(call.output);
    if (!weights.defined() || !drawn.defined()) return false;
    const at::Tensor impossible = weights.gather(-1, drawn).eq(0).any(-1);
    // Without replacement, a row may run out of possible draws.
    return impossible.any().item<bool>() &&
           (impossible & weights.ne(0).sum(-1).ge(drawn.size(-1))).any().item<bool>();
  }
};

}  // namespace

void add_unary_family(OpTable& table) {
  constexpr unsigned kAbsorbs = Handling::absorbs;
  for (const char* name : {"exp",   "exp2",  "expm1", "sinh",    "sqrt",  "rsqrt", "log",  "log2",
                           "log10", "log1p", "asin",  "acos",    "atanh", "acosh", "tanh", "atan",
                           "asinh", "erf",   "erfc",  "sigmoid", "sin",   "cos"}) {
    table.add(name, kPointwise, Curve(*find_function(name)));
  }
  table.add("sqrt log log2 log10 log1p expm1 sin cos tanh", kExact);
  table.add("sqrt", kProduct);
  table.add("sigmoid log_sigmoid binary_cross_entropy_with_logits", kProbabilities);
  table.add("exp", kExponential);
  table.add("log_sigmoid", kLogarithms);
  table.add("sin cos", kNeedsDigits);
  table.add("rsqrt log log2 log10 log1p atanh", kPole);
  table.add("logit special_logit xlogy lgamma digamma erfinv", kPole);
  table.add("neg", kPointwise | kProduct | kExact,
            Kernel(Handling::shows, [](const OpCall& x) { return negated(x.at(0)); }));
  table.add("abs", kPointwise | kProduct | kExact,
            Kernel(Handling::shows, [](const OpCall& x) { return magnitude_of(x.at(0)); }));

  table.add("gelu silu mish leaky_relu", kPointwise, Kernel(Handling::shows, activation));
  table.add("elu", kPointwise, Kernel(kAbsorbs, activation));
  table.add("softplus log_sigmoid hardsigmoid", kPointwise, Kernel(kAbsorbs, softened));
  table.add("hardswish selu celu logaddexp", kPointwise,
            Kernel(kAbsorbs, [](const OpCall& x) { return OpModel().output(x); }));
  table.add("floor ceil round trunc", kPointwise | kExact | kNeedsDigits,
            Kernel(Handling::shows, stepped));
  table.add("frac remainder fmod", kPointwise | kExact | kNeedsDigits, Kernel(0));
  table.add("sign sgn threshold", kPointwise | kExact, Kernel(kAbsorbs));

  table.add("relu", kPointwise | kExact,
            Kernel(kAbsorbs, [](const OpCall& x) { return greater_of(x.at(0), point(0)); }));
  table.add("relu6", kPointwise | kExact, Kernel(kAbsorbs, [](const OpCall& x) {
              return lesser_of(greater_of(x.at(0), point(0)), point(6));
            }));
  constexpr uint64_t kClamps = kGuards | kPointwise | kExact;
  table.add("clamp clip clamp_min clamp_max hardtanh minimum maximum", kClamps, Clamp(kAbsorbs));
  table.add("fmin fmax", kClamps, Clamp(kAbsorbs | Handling::cleans_nan, [](const OpCall& x) {
              return either(clamp(x), either(x.at(0), x.at(1)));
            }));
  table.add("nan_to_num", kClamps, NanToNum());

  table.add("multinomial", kAsserts, Multinomial());
  table.add("exponential", kOverwrites,
            Kernel(0, [](const OpCall& /*call*/) { return Range{.low = 0, .zero = false}; }));
}

}  // namespace halfwatch::detail
