// A peak may rise on a longer input by chance. It counts as growth only where the op can cause
// that, or reads a value that grows.

#include "repair/growth.h"

#include <halfwatch/detail/verify.h>

#include <algorithm>

namespace halfwatch::detail {

bool grows(const std::vector<double>& peaks) {
  constexpr double kLeastGrowth = 1.3;  // a norm grows by the root of two
  return peaks.size() == kSteps && std::ranges::adjacent_find(peaks, [](double a, double b) {
                                     return !(b > kLeastGrowth * a);
                                   }) == peaks.end();
}

bool may_grow(std::string_view op) {
  op = without_namespace(op);
  if (op.ends_with('_')) op.remove_suffix(1);
  const uint64_t facts = facts_of(op);
  return (facts & kCasts) != 0 ||
         (op != "linear" &&
          (facts & (kPointwise | kCopies | kConvolves | kAddsBias | kNormalizes)) == 0);
}

void mark_growth(Facts& facts, const Units& units, const std::vector<Facts>& steps, bool unfused) {
  std::set<size_t> growing;  // units
  for (size_t i = 0; i < facts.nodes.size(); ++i) {
    const Units::Node& node = units.nodes[i];
    std::vector<double> peaks;
    for (const Facts& step : steps) {
      const Facts::Node& seen = step.nodes[i];
      peaks.push_back(std::max(node.carries_mask ? seen.result.max : seen.result.peak(),
                               unfused ? seen.inner : 0));
    }
    if (!grows(peaks)) continue;
    const bool reads_size =
        !std::ranges::equal(steps.front().nodes[i].args, steps.back().nodes[i].args, {},
                            &Facts::Argument::number, &Facts::Argument::number) ||
        std::ranges::any_of(facts.nodes[i].args, &Facts::Argument::indices);
    const bool inherits = std::ranges::any_of(node.operands, [&](const Units::Operand& operand) {
      return growing.contains(units.unit_of(operand.value));
    });
    const Op& op = *units.graph.nodes[i].op;
    if (!inherits && !reads_size && (op.is(kPointwise) || !may_grow(op.name))) continue;
    facts.nodes[i].grows = true;
    growing.insert(node.unit);
  }
}

}  // namespace halfwatch::detail
