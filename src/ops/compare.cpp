// Comparisons, and ops that pick or order elements by their values.

#include "ops/table.h"

namespace halfwatch::detail {
namespace {

class Comparing final : public Kernel {
 public:
  Comparing() : Kernel(0, [](const OpCall& x) { return comparison_of(x.at(0), x.at(1)); }) {}

  /// `x == inf` and `x != x` are tests for Inf and NaN.
  [[nodiscard]] Handling handling(const Op& /*op*/, Arguments args,
                                  size_t /*position*/) const override {
    const bool with_infinity = !args.empty() && std::isinf(number_in(args[1]).value_or(0));
    return {Handling::absorbs | (with_infinity ? Handling::tests : 0U)};
  }
};

class Ranking final : public Kernel {
 public:
  /// With `values`, its first output has the elements that it picks.
  explicit Ranking(bool values) : Kernel(0), values_(values) {}

  [[nodiscard]] Range output(const OpCall& call) const override {
    const Range operand = call.at(0);
    if (call.op.find("other")) {  // max and min of two tensors
      const bool greater = call.op.short_name().ends_with("max");
      return greater ? greater_of(operand, call.at(1)) : lesser_of(operand, call.at(1));
    }
    Range picked = either(operand, operand);
    picked.small += picked.error;
    if (values_ && call.output.position == 0) return picked;
    return operand.error == 0 || picks_sound_elements(call, picked)
               ? whole_numbers()
               : abrupt(whole_numbers(), {operand});
  }

  [[nodiscard]] Handling handling(const Op& op, Arguments /*args*/,
                                  size_t position) const override {
    if (op.is(kGuards))
      return {Handling::clamps | Handling::absorbs | (position == 1 ? Handling::limit : 0U)};
    return {values_ ? Handling::copies | Handling::takes_mask | Handling::ranks : 0U};
  }

  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    if (call.op.find("other")) return by_element(call);
    Split split = along_dim(call).value_or(unsplit(call));
    split.ranks = !values_ || call.output.position == 1;
    return split;
  }

  [[nodiscard]] Split split_further(const OpCall& call, Split coarse) const override {
    const bool folds = !coarse.ranks && !call.op.find("k") && !call.op.find("descending");
    return folds ? folded(call, std::move(coarse)) : coarse;
  }

 private:
  /// Whether all that it picks is too large to be off, or to be passed by what is.
  [[nodiscard]] bool picks_sound_elements(const OpCall& call, const Range& picked) const {
    const Stats& values = call.first_output;
    if (values_) return values.zeros == 0 && values.min_abs > picked.small;
    if (call.op.short_name() != "argmax" || picked.low < 0) return false;
    const c10::IValue& dim = call.argument("dim");
    return dim.isInt() ? call.rows_below(0, dim.toInt(), 2 * picked.small) == 0
                       : picked.high > picked.small;
  }

  bool values_;
};

}  // namespace

void add_compare_family(OpTable& table) {
  table.add("eq ne lt le gt ge", kPointwise, Comparing());
  table.add("isnan isinf isfinite isposinf isneginf", kPointwise,
            Kernel(Handling::tests, [](const OpCall& /*call*/) { return whole_numbers(0, 1); }));
  table.add("topk sort amax amin", kPicks | kExact, Ranking(/*values=*/true));
  table.add("max min", kGuards | kExact, Ranking(/*values=*/true));
  table.add("argmax argmin argsort", 0, Ranking(/*values=*/false));
  table.add("nonzero", kPicks);
}

}  // namespace halfwatch::detail
