// Ops that make booleans from a suspect value. They leave it as it is, but the program may act on
// them.

#include <fmt/format.h>

#include <algorithm>

#include "verdict/judge.h"

namespace halfwatch::detail {
namespace {

/// Whether Inf or NaN falls on the same side of a bound as the true value would.
bool compares_truly(const Step& step, const Value& input, const Taint& taint) {
  const Kind kind = taint.origin->finding.kind;
  if (kind == Kind::nan || taint.stats.nan > 0) return kind == Kind::nan;
  const auto rescales = [](const Record& one) { return !one.op->is(kCopies | kAdds); };
  const auto too_large = [&](double bound) { return std::abs(bound) > limits(input.dtype).max; };
  return (kind == Kind::underflow ||
          (kind == Kind::overflow && std::ranges::none_of(taint.trail, rescales))) &&
         std::ranges::none_of(scalars_of(*step.op, step.args), too_large);
}

}  // namespace

void Judge::tested(const Step& step) {
  const auto suspect = [](const Value& input) {
    const Taint* taint = input.storage->taint.get();
    return taint != nullptr && taint->origin && taint->form == Taint::Form::special;
  };
  const bool alone = std::ranges::count_if(step.inputs, suspect) == 1;
  for (const Value& input : step.inputs) {
    if (!suspect(input)) continue;
    Taint& taint = *input.storage->taint;
    Origin& origin = *taint.origin;
    const bool nan = taint.stats.nan > 0;
    if (origin.finding.kind == Kind::overflow && !only_neg_inf(taint.stats))
      origin.detected |= nan || step.op->is(kTestsInf);
    if (!alone || !step.op->is(kOrders) || !compares_truly(step, input, taint)) continue;
    taint.passed_over = true;
    if (!origin.convicted && origin.finding.consequence.empty())
      origin.finding.consequence =
          fmt::format("harmless: {} only compares it", step.op->short_name());
  }
}

}  // namespace halfwatch::detail
