#include "repair/units.h"

#include <algorithm>

#include "core/thresholds.h"
#include "ops/casts.h"
#include "repair/partition.h"
#include "trace/storage.h"

namespace halfwatch::detail {
namespace {

using Kind = Graph::Node::Kind;
using Role = Units::Role;

bool only_zeros_or(const Spread& range, double huge) {
  return range.max <= 0 && range.min_abs >= huge;
}

}  // namespace

Units::Units(const Graph& graph, const Facts& facts) : graph(graph), facts(facts) {
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    const Graph::Node& code = graph.nodes[i];
    Node& node = nodes.emplace_back();
    for (size_t position = 0; position < code.args.size(); ++position) {
      const bool read =
          position >= code.op->parameters.size() || code.op->parameters[position].read;
      for (const size_t value : code.args[position]) {
        if (is_real(value)) node.operands.push_back({position, value, read});
      }
    }
    node.role = role_of(i);
  }
  join();

  for (size_t value = 0; value < graph.values.size(); ++value) {
    Unit& unit = units[unit_of(value)];
    unit.external |= graph.values[value].external;
    unit.fixed |= graph.values[value].stays_wide;
    unit.seen |= facts.values[value].seen;
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    Node& node = nodes[i];
    if (node.role == Role::none || node.role == Role::view) continue;
    Unit& unit = units[node.unit];
    find_masks(i);
    if (node.role == Role::leaf) {
      unit.weight |= graph.nodes[i].kind == Kind::weight;
      continue;
    }
    unit.writers.push_back(i);
    unit.seen |= facts.nodes[i].calls > 0;
    unit.fixed |= node.role == Role::fixed || node.role == Role::native;
    for (const Operand& operand : node.operands) {
      if (!operand.read && node.role != Role::fixed) continue;
      Unit& from = units[unit_of(operand.value)];
      node.reads_weights |= &from == &unit ? from.weight : from.only_weight();
      if (&from != &unit) from.readers.push_back(i);
    }
  }
}

bool Units::is_real(size_t value) const {
  return facts.values[value].real || !facts.values[value].seen;
}

Role Units::role_of(size_t index) const {
  const Graph::Node& code = graph.nodes[index];
  const Facts::Node& seen = facts.nodes[index];
  const std::vector<Operand>& operands = nodes[index].operands;
  const bool makes_real =
      std::ranges::any_of(code.results, [&](size_t value) { return is_real(value); });
  if ((operands.empty() && !makes_real) || code.only_asks()) return Role::none;
  switch (code.kind) {
    case Kind::input:
    case Kind::weight:
      return Role::leaf;
    case Kind::view:
      return Role::view;
    case Kind::store:
      return makes_real ? Role::store : Role::none;
    case Kind::opaque:
      return Role::fixed;
    case Kind::op:
      break;
  }
  if (seen.calls == 0) return code.returns_view ? Role::store : Role::fixed;
  const bool reads_real = std::ranges::any_of(operands, &Operand::read);
  if (seen.other_floats || code.op->is(kCollective) ||
      (code.op->is(kCustom) && !code.op->name.starts_with("prim::"))) {
    return Role::fixed;
  }
  if (code.returns_view || (seen.aliases && !code.op->is(kMutates))) {
    if (makes_real && reads_real) return Role::view;
    // It reads the bits of one dtype as another.
    if (!code.op->is(kCasts) && (makes_real || reads_real)) return Role::fixed;
  }
  if (code.op->is(kMutates)) return Role::compute;
  if (!makes_real) return reads_real ? Role::compare : Role::none;
  const bool told_dtype = std::ranges::any_of(code.op->parameters, &Parameter::dtype);
  return !operands.empty() || told_dtype ? Role::compute : Role::native;
}

void Units::join() {
  // Each node gets a value of its own, which stands for what it computes in.
  const size_t size = graph.values.size() + nodes.size();
  const auto own = [&](size_t node) { return graph.values.size() + node; };
  Partition shared(size);
  for (const auto& [a, b] : facts.ties) shared.join(a, b);
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i].role == Role::none) continue;
    for (const size_t value : graph.nodes[i].results) {
      if (is_real(value)) shared.join(value, own(i));
    }
    for (const Operand& operand : nodes[i].operands) {
      const bool takes_as_is = nodes[i].role == Role::view || graph.values[operand.value].container;
      if ((takes_as_is && operand.read) || graph.nodes[i].writes(operand.position))
        shared.join(operand.value, own(i));
    }
  }

  // A store may hold a cast in place of the tensor itself, unless either is written later.
  Partition reachable = shared;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i].role != Role::store) continue;
    for (const Operand& operand : nodes[i].operands) reachable.join(operand.value, own(i));
  }
  std::map<size_t, size_t> last_writes;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (nodes[i].role == Role::none || !graph.nodes[i].op->is(kMutates)) continue;
    size_t& last = last_writes[reachable.find(own(i))];
    last = std::max({last, i, graph.nodes[i].loop_end});
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    const auto last = last_writes.find(reachable.find(own(i)));
    if (nodes[i].role != Role::store || last == last_writes.end() || last->second < i) continue;
    for (const Operand& operand : nodes[i].operands) shared.join(operand.value, own(i));
  }

  units.resize(size);
  for (size_t value = 0; value < size; ++value) {
    unit_of_.push_back(shared.find(value));
    if (const auto last = last_writes.find(reachable.find(value)); last != last_writes.end())
      units[unit_of_.back()].last_write = last->second;
  }
  for (size_t i = 0; i < nodes.size(); ++i) nodes[i].unit = unit_of(own(i));
}

/// As a watch knows masks (see Lineage), but from the code too: the inputs may have masked nothing.
void Units::find_masks(size_t index) {
  const Op& op = *graph.nodes[index].op;
  const Facts::Node& seen = facts.nodes[index];
  Node& node = nodes[index];
  if (node.role == Role::leaf) {
    node.carries_mask = seen.result.min <= -kWideLimit ||
                        (seen.result.min < 0 && only_zeros_or(seen.result, kMaskMagnitude));
  }
  const bool fills = op.is(kCopies) || std::ranges::none_of(seen.args, &Facts::Argument::tensor);
  const bool scales = op.is(kProduct) && !op.is(kDivides);
  for (size_t position = 0; position < seen.args.size(); ++position) {
    const double number = seen.args[position].number.value_or(0);
    if (!(number <= -kMaskMagnitude) || std::isinf(number) || seen.args[position].varies) continue;
    if (fills || (number <= -kWideLimit && op.is(kPointwise) && !op.is(kDivides)) ||
        (scales && only_zeros_or(seen.result, -number * (1 - kNegligible)))) {
      node.mask_numbers.push_back(position);
      node.carries_mask = true;
    }
  }
  const bool passes =
      node.role == Role::store || op.is(kAdds | kCopies | kGuards | kAddsBias | kProduct);
  for (const Operand& operand : node.operands) {
    node.carries_mask |= passes && operand.read && op.passes_mask(operand.position) &&
                         units[unit_of(operand.value)].mask;
  }
  units[node.unit].mask |= node.carries_mask;
}

bool Units::is_free(size_t unit) const {
  const Unit& one = units[unit];
  return !one.writers.empty() && one.seen && !one.fixed && !one.external;
}

std::vector<bool> Units::complete(const Reasons& chosen) const {
  std::vector<bool> wide(units.size());
  for (size_t i = 0; i < units.size(); ++i)
    wide[i] = !units[i].external && (units[i].fixed || !units[i].seen || chosen.contains(i));
  for (const Node& node : nodes) {
    if (node.role != Role::compare || !is_free(node.unit)) continue;
    for (const Operand& operand : node.operands)
      wide[node.unit] = wide[node.unit] || wide[unit_of(operand.value)];
  }
  if (!facts.to_rescale) close_gaps(wide);
  for (size_t i = 0; i < units.size(); ++i) {
    if (!units[i].only_weight() || units[i].external) continue;
    for (const size_t reader : units[i].readers)
      wide[i] = wide[i] || (facts.nodes[reader].calls > 0 && wide[nodes[reader].unit]);
    // Cast the few rows that are picked from a wide table, and not the table.
    for (const size_t reader : units[i].readers) {
      if (wide[i] && graph.nodes[reader].op->is(kPicks) && is_free(nodes[reader].unit))
        wide[nodes[reader].unit] = true;
    }
  }
  return wide;
}

/// Cheap ops that lie wholly between wide ones would only add a cast down and one back up.
void Units::close_gaps(std::vector<bool>& wide) const {
  std::vector<bool> gap(units.size());
  std::vector<size_t> pending;
  for (size_t i = 0; i < units.size(); ++i) {
    gap[i] = !wide[i] && is_free(i) && !units[i].readers.empty() &&
             std::ranges::all_of(units[i].writers, [&](size_t writer) {
               return !nodes[writer].reads_weights && facts.nodes[writer].work == 0 &&
                      !nodes[writer].operands.empty();
             });
    if (!wide[i] && !gap[i]) pending.push_back(i);
  }
  const auto open = [&](size_t unit) {
    if (gap[unit]) pending.push_back(unit);
    gap[unit] = false;
  };
  while (!pending.empty()) {
    const Unit& narrow = units[pending.back()];
    pending.pop_back();
    for (const size_t reader : narrow.readers) open(nodes[reader].unit);
    for (const size_t writer : narrow.writers) {
      for (const Operand& operand : nodes[writer].operands) open(unit_of(operand.value));
    }
  }
  for (size_t i = 0; i < units.size(); ++i) wide[i] = wide[i] || gap[i];
}

Conversion Units::conversion(const std::vector<bool>& wide, const Room& room) const {
  using Type = Conversion::Type;
  Conversion conversion{.narrow = room.dtype, .lowest = room.lowest, .types = {}, .edits = {}};
  for (size_t value = 0; value < graph.values.size(); ++value) {
    const size_t unit = unit_of(value);
    conversion.types.push_back(!is_real(value)    ? Type::other
                               : wide[unit]       ? Type::wide
                               : units[unit].mask ? Type::narrow_mask
                                                  : Type::narrow);
  }
  for (size_t i = 0; i < nodes.size(); ++i) conversion.edits.push_back(edit(i, wide, conversion));
  return conversion;
}

Conversion::Edit Units::edit(size_t index, const std::vector<bool>& wide,
                             const Conversion& conversion) const {
  const Node& node = nodes[index];
  const Graph::Node& code = graph.nodes[index];
  const Facts::Node& seen = facts.nodes[index];
  if (node.role == Role::none || node.role == Role::leaf) return {};
  const bool is_wide = wide[node.unit];
  Conversion::Edit edit{.dtype = is_wide ? at::kFloat : conversion.narrow};
  const bool as_it_was = node.role == Role::fixed || seen.calls == 0;
  for (const Operand& operand : node.operands) {
    const size_t from = unit_of(operand.value);
    if (wide[from] == is_wide || (!operand.read && !as_it_was) ||
        graph.values[operand.value].container) {
      continue;
    }
    edit.casts.push_back({.position = operand.position,
                          .value = operand.value,
                          .dtype = edit.dtype,
                          .saturates = !is_wide && units[from].mask,
                          .shared = is_final(from, index),
                          .unseen = !facts.values[operand.value].seen});
  }
  if (as_it_was) return edit;
  for (const size_t position : node.mask_numbers) {
    if (!is_wide && seen.args[position].number < conversion.lowest) edit.masks.push_back(position);
  }
  if (node.role != Role::compute && node.role != Role::view) return edit;
  if (std::ranges::none_of(code.results, [&](size_t value) { return is_real(value); })) return edit;

  const bool reads_real = std::ranges::any_of(node.operands, &Operand::read);
  for (size_t position = 0; position < std::min(code.op->parameters.size(), seen.args.size());
       ++position) {
    if (code.op->parameters[position].dtype && (seen.args[position].given || !reads_real))
      edit.dtype_position = position;
  }
  edit.borrows_type = borrows_dtype(*code.op) && code.args.size() > 1 && !code.args[1].empty();
  return edit;
}

}  // namespace halfwatch::detail
