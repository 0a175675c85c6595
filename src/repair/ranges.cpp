#include "repair/ranges.h"

#include "repair/needs.h"
#include "repair/partition.h"

namespace halfwatch::detail {
namespace {

using Access = Ranges::Access;
using Role = Units::Role;

/// ONNX's Dropout also reads its ratio.
bool is_viewed(const Units::Node& node, const Units::Operand& operand) {
  return node.role == Role::view && operand.read && operand.position == 0;
}

/// The results of one ONNX node have one dtype, and so one unit, but each its own exponent.
Partition storages_of(const Units& units) {
  Partition storages(units.graph.values.size());
  for (const auto& [a, b] : units.facts.ties) storages.join(a, b);
  for (size_t i = 0; i < units.nodes.size(); ++i) {
    const Graph::Node& code = units.graph.nodes[i];
    for (const Units::Operand& operand : units.nodes[i].operands) {
      if (!is_viewed(units.nodes[i], operand) && !code.writes(operand.position)) continue;
      for (const size_t result : code.results) {
        if (units.is_real(result)) storages.join(operand.value, result);
      }
    }
  }
  return storages;
}

class Gauge {
 public:
  Gauge(const Units& units, const Room& room, const Allowances& allowances, const Reasons& wide)
      : units_(units), allowances_(allowances), wide_(units.complete(wide)) {
    ranges.most = room.most;
    ranges.least = room.least;
    Partition storages = storages_of(units);
    for (size_t value = 0; value < units.graph.values.size(); ++value)
      ranges.values.push_back({.storage = storages.find(value)});
    for (size_t i = 0; i < units.nodes.size(); ++i) add_results(i);
    for (size_t value = 0; value < ranges.values.size(); ++value) add_value(value);
    for (size_t i = 0; i < units.nodes.size(); ++i) add_node(i);
    for (size_t value = 0; value < ranges.values.size(); ++value) {
      ranges.values[value] = storage(value);
      ranges.values[value].real = units.is_real(value);
    }
  }

  Ranges ranges;

 private:
  Ranges::Value& storage(size_t value) { return ranges.values[ranges.values[value].storage]; }

  void add_results(size_t index) {
    const Graph::Node& code = units_.graph.nodes[index];
    for (const size_t value : code.results) {
      const Facts::Value& seen = units_.facts.values[value];
      Ranges::Value& into = storage(value);
      const bool matters =
          seen.quietest < seen.quietest_in_range && allowances_.quiet_rows.contains(key_of(code));
      into.peak = std::max(into.peak,
                           units_.nodes[index].carries_mask ? seen.range.max : seen.range.peak());
      into.quietest = std::min(
          {into.quietest, seen.range.faintest, matters ? seen.quietest : seen.quietest_in_range});
      if (!allowances_.fit_all && allowances_.harmless.contains(index))
        excused_.insert(into.storage);
    }
  }

  void add_value(size_t value) {
    if (!units_.is_real(value)) return;
    const Graph::Value& code = units_.graph.values[value];
    Ranges::Value& into = storage(value);
    const bool excused = excused_.contains(into.storage);
    into.unscaled |=
        code.external || code.stays_wide || !units_.facts.values[value].seen || excused;
    into.unlimited |= wide_[units_.unit_of(value)] || excused;
    into.mask |= units_.units[units_.unit_of(value)].mask;
  }

  Access access_to(size_t index, const Units::Operand& operand) {
    const Graph::Node& code = units_.graph.nodes[index];
    const Units::Node& node = units_.nodes[index];
    const Units::Unit& from = units_.units[units_.unit_of(operand.value)];
    const Ranges::Value& value = storage(operand.value);
    if (from.only_weight() && value.peak == 0 && !value.mask) return Access::zeros;
    // To multiply a weight at each call would cost as much as to hold it twice, and a narrow mask
    // would no longer outweigh the scores.
    const bool shares_memory = is_viewed(node, operand) || code.writes(operand.position) ||
                               (code.returns_view && node.role == Role::fixed) ||
                               (code.op->is(kKeepsAverages) && operand.position > 0);
    return shares_memory || from.only_weight() || value.mask || node.role == Role::none ||
                   units_.graph.values[operand.value].container || excused_.contains(value.storage)
               ? Access::as_stored
               : Access::multiplied;
  }

  void add_node(size_t index) {
    const Graph::Node& code = units_.graph.nodes[index];
    const Units::Node& node = units_.nodes[index];
    const Facts::Node& seen = units_.facts.nodes[index];
    Ranges::Node& into = ranges.nodes.emplace_back();
    into.masks = node.mask_numbers;
    into.inside = allowances_.unfused ? seen.inner : 0;
    into.wide = wide_[node.unit];
    into.view = node.role == Role::view;
    into.opaque = node.role == Role::fixed || seen.calls == 0;
    for (const Units::Operand& operand : node.operands) {
      if (!operand.read && !(into.opaque && code.writes(operand.position))) continue;
      const std::vector<size_t>& list = code.args[operand.position];
      into.opaque |= !std::ranges::all_of(list, [&](size_t one) { return units_.is_real(one); });
      Ranges::Value& value = storage(operand.value);
      double peak = value.peak;
      if (list.size() == 1 && !value.mask) {  // it may read only a part
        const Spread& range = seen.args[operand.position].range;
        peak = range.peak();
        value.quietest = std::min(value.quietest, range.faintest);
      }
      if (node.carries_mask && !value.mask) peak *= kMaskOutweighs;
      into.operands.push_back({operand.position, operand.value, peak, access_to(index, operand)});
    }
  }

  const Units& units_;
  const Allowances& allowances_;
  std::vector<bool> wide_;
  std::set<size_t> excused_;  // the storages that may leave the range, as long as they are unscaled
};

}  // namespace

Ranges ranges_of(const Units& units, const Room& room, const Allowances& allowances,
                 const Reasons& wide) {
  return Gauge(units, room, allowances, wide).ranges;
}

}  // namespace halfwatch::detail
