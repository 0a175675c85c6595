// In an fp32 graph, `x.float()` and `x.to(weight.dtype)` are the same op. In doubt, a cast is taken
// to be to fp32. And since it gave the tensor itself, a tracer has all later readers of `x` read
// the cast, so a residual stream beside such a norm is wide too.

#include "repair/own_casts.h"

#include <algorithm>

#include "ops/casts.h"

namespace halfwatch::detail {
namespace {

using Role = Units::Role;

enum class Width : uint8_t {
  narrow,
  doubtful,  // it follows the cast of a wide value, which is mostly the cast back
  wide,
};

bool names_dtype(const Units& units, size_t index) {
  const Op& op = *units.graph.nodes[index].op;
  if (changes_device_only(op) && units.nodes[index].role == Role::view) return false;
  const std::vector<Facts::Argument>& args = units.facts.nodes[index].args;
  for (size_t i = 0; i < std::min(op.parameters.size(), args.size()); ++i) {
    if (op.parameters[i].dtype && args[i].given)
      return std::ranges::any_of(args, &Facts::Argument::tensor);
  }
  return false;
}

bool is_cast(const Units& units, size_t index) {
  const Graph::Node& code = units.graph.nodes[index];
  const bool borrows = borrows_dtype(*code.op) && code.args.size() > 1 && !code.args[1].empty();
  return borrows || (code.op->is(kCasts) && names_dtype(units, index));
}

/// It throws unless its operands have one dtype.
bool ends_promotion(const Units& units, size_t index) {
  const Op& op = *units.graph.nodes[index].op;
  return op.is(kMixes | kAttention) ||
         (units.nodes[index].role == Role::compute && units.nodes[index].reads_weights &&
          !op.is(kPointwise | kNormalizes | kCopies));
}

/// For each value, whether a mask is made of it before the next cast.
std::vector<bool> make_masks(const Units& units) {
  std::vector<bool> makes(units.graph.values.size());
  for (size_t i = units.nodes.size(); i-- > 0;) {
    const bool does = !units.nodes[i].mask_numbers.empty() ||
                      std::ranges::any_of(units.graph.nodes[i].results,
                                          [&](size_t value) { return bool{makes[value]}; });
    if (!does || is_cast(units, i) || ends_promotion(units, i)) continue;
    for (const Units::Operand& operand : units.nodes[i].operands) makes[operand.value] = true;
  }
  return makes;
}

/// Of each node, by type promotion.
std::vector<Width> widths_of(const Units& units) {
  const std::vector<bool> makes_mask = make_masks(units);
  std::vector<Width> values(makes_mask.size());
  std::vector<Width> nodes(units.nodes.size());
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Graph::Node& code = units.graph.nodes[i];
    const Units::Node& node = units.nodes[i];
    if (node.role == Role::none || node.role == Role::leaf) continue;
    Width most = Width::narrow;
    bool all = true;
    for (const Units::Operand& operand : node.operands) {
      const Width width = operand.read ? values[operand.value] : Width::narrow;
      most = std::max(most, width);
      all &= width != Width::narrow || units.units[units.unit_of(operand.value)].mask;
    }
    Width& width = nodes[i] = most;
    if (names_dtype(units, i)) {
      const bool only_mask = node.operands.empty() && units.facts.nodes[i].result.peak() <= 1 &&
                             !code.results.empty() && makes_mask[code.results[0]];
      const bool of_wide = most != Width::narrow && code.op->is(kCasts);
      width = only_mask ? Width::narrow : of_wide ? Width::doubtful : Width::wide;
    } else if (is_cast(units, i)) {
      width = std::min(values[code.args[1][0]], Width::doubtful);
    } else if (ends_promotion(units, i) && !all) {
      width = Width::narrow;
    } else if (most == Width::doubtful && code.op->is(kReduces | kNormalizes | kSoftmax)) {
      width = Width::wide;  // which is what people cast for
    }
    for (const size_t value : code.results) values[value] = width;
  }
  return nodes;
}

}  // namespace

std::vector<size_t> behind_own_casts(const Units& units) {
  const std::vector<Width> widths = widths_of(units);
  // A doubtful stretch is the model's own if it leads to another cast, or to a wide node.
  std::vector<bool> leads_on(units.graph.values.size());
  std::vector<size_t> kept;
  for (size_t i = widths.size(); i-- > 0;) {
    const Units::Node& node = units.nodes[i];
    const bool stays = widths[i] == Width::wide ||
                       (widths[i] == Width::doubtful &&
                        std::ranges::any_of(units.graph.nodes[i].results,
                                            [&](size_t value) { return bool{leads_on[value]}; }));
    if (stays && (node.role == Role::compute || node.role == Role::compare)) kept.push_back(i);
    if (!is_cast(units, i) && (!stays || names_dtype(units, i))) continue;
    for (const Units::Operand& operand : node.operands) leads_on[operand.value] = true;
  }
  return kept;
}

}  // namespace halfwatch::detail
