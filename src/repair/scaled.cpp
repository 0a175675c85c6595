#include "repair/scaled.h"

#include <fmt/format.h>

#include <cmath>
#include <tuple>

#include "render/words.h"

namespace halfwatch::detail {
namespace {

Spread scaled(const Spread& range, int exponent) {
  const double factor = std::exp2(-exponent);
  return {range.min * factor, range.max * factor, range.min_abs * factor, range.faintest * factor};
}

/// A narrow factor must itself be a normal number.
std::vector<double> factors_of(int bits, const Limits* narrow) {
  const int most = narrow != nullptr ? -std::ilogb(narrow->min_normal) : std::abs(bits);
  std::vector<double> factors;
  while (bits != 0) {
    const int step = std::clamp(bits, -most, most);
    factors.push_back(std::exp2(step));
    bits -= step;
  }
  return factors;
}

void lower(std::optional<double>& least, double value) {
  least = std::min(least.value_or(value), value);
}

}  // namespace

Scaled::Scaled(const Graph& graph, Facts facts, const Room& room, const Allowances& allowances,
               const Reasons& wide, const Solver& solve)
    : room_(room),
      facts_(std::move(facts)),
      units_(graph, facts_),
      ranges_(ranges_of(units_, room, allowances, wide)),
      scales_(solve(ranges_)) {
  for (size_t i = 0; i < graph.nodes.size(); ++i) scale(i);
}

Spread Scaled::stored(const Spread& range, size_t value, int exponent) const {
  Spread result = scaled(range, exponent);
  if (scales_.inverses.contains(ranges_.values[value].storage))
    result.max = std::min(result.max, 1 / std::sqrt(room_.format->min_subnormal));
  return result;
}

bool Scaled::fits(size_t value, int exponent) const {
  const Ranges::Value& range = ranges_.values[value];
  return std::ldexp(range.peak, -exponent) <= room_.most &&
         std::ldexp(range.quietest, -exponent) >= room_.least;
}

void Scaled::scale(size_t index) {
  const Graph::Node& code = units_.graph.nodes[index];
  const Scales::Node& scales = scales_.nodes.at(index);
  const std::vector<Ranges::Operand>& operands = ranges_.nodes[index].operands;
  Facts::Node& node = facts_.nodes[index];
  node.inner = std::ldexp(node.inner, -scales.inside);
  node.result = {};
  for (const size_t value : code.results)
    node.result.cover(stored(facts_.values[value].range, value, scales_.values.at(value)));
  for (const Ranges::Operand& operand : operands) {
    if (code.args[operand.position].size() > 1) node.args[operand.position].range = {};
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    Spread& range = node.args[operands[i].position].range;
    if (code.args[operands[i].position].size() > 1) {
      range.cover(scaled({.max = ranges_.values[operands[i].value].peak}, scales.operands.at(i)));
    } else {
      range = stored(range, operands[i].value, scales.operands.at(i));
    }
  }
  for (const auto& [position, exponent] : scales.numbers) {
    if (auto& number = node.args.at(position).number) *number = std::ldexp(*number, -exponent);
  }
  for (const size_t position : scales.epsilons) {
    if (auto& number = node.args.at(position).number)
      *number = std::max(*number, room_.format->min_subnormal);
  }
}

Conversion Scaled::conversion(const Reasons& chosen) const {
  const std::vector<bool> wide = units_.complete(chosen);
  Conversion conversion = units_.conversion(wide, room_);
  conversion.exponents = scales_.values;
  for (size_t index = 0; index < units_.nodes.size(); ++index) {
    const Scales::Node& scales = scales_.nodes[index];
    const bool reads_wide = wide[units_.nodes[index].unit];
    Conversion::Edit& edit = conversion.edits[index];
    edit.numbers = scales.numbers;
    edit.lift = scales.lift;
    const auto is_narrow = [&](size_t node) { return !wide[units_.nodes[node].unit]; };
    if (!reads_wide || std::ranges::any_of(scales.guarded, is_narrow))
      edit.epsilons = scales.epsilons;
    for (size_t i = 0; i < scales.operands.size(); ++i) {
      const Ranges::Operand& operand = ranges_.nodes[index].operands.at(i);
      const int bits = scales_.values[operand.value] - scales.operands[i];
      if (bits == 0 || operand.access == Ranges::Access::zeros) continue;
      const size_t from = units_.unit_of(operand.value);
      const bool narrow = reads_wide
                              ? !wide[from] && fits(operand.value, scales.operands[i])
                              : !wide[from] || fits(operand.value, scales_.values[operand.value]);
      edit.shifts.push_back({.position = operand.position,
                             .value = operand.value,
                             .dtype = narrow ? room_.dtype : at::kFloat,
                             .factors = factors_of(bits, narrow ? room_.format : nullptr),
                             .shared = units_.is_final(from, index)});
    }
  }
  return conversion;
}

Reasons Scaled::too_wide() const {
  Reasons reasons;
  for (size_t index = 0; index < units_.nodes.size(); ++index) {
    const Graph::Node& code = units_.graph.nodes[index];
    for (const size_t result : code.results) {
      const Ranges::Value& value = ranges_.values[result];
      if (!value.real || value.unlimited || value.mask ||
          value.peak / value.quietest <= room_.most / room_.format->min_normal) {
        continue;
      }
      const size_t unit = units_.nodes[index].unit;
      const std::string why =
          fmt::format("{} has rows from {} to {}, a wider range than {} has", code.short_name(),
                      number(value.quietest), number(value.peak), room_.format->name);
      reasons.try_emplace(unit, why);
      for (const size_t reader : units_.units[unit].readers)
        reasons.try_emplace(units_.nodes[reader].unit, why);
    }
  }
  return reasons;
}

Plan::Rescaling Scaled::account(const Conversion& conversion, const Facts& measured) const {
  const Graph& graph = units_.graph;
  Plan::Rescaling account;
  std::set<std::tuple<size_t, at::ScalarType, std::vector<double>>> made;
  for (size_t index = 0; index < graph.nodes.size(); ++index) {
    const Graph::Node& code = graph.nodes[index];
    for (const size_t value : code.results) {
      const Spread& range = measured.values[value].range;
      const double peak = ranges_.values[value].mask ? range.max : range.peak();
      if (peak == 0) continue;
      const int exponent = scales_.values[value];
      const double headroom = std::log2(room_.format->max / peak);
      const double after =
          std::log2(room_.format->max / stored({.max = peak}, value, exponent).peak());
      if (conversion.is_narrow(value) && !ranges_.values[value].unlimited) {
        lower(account.headroom_before, headroom);
        lower(account.headroom_after, after);
      }
      if (exponent == 0) continue;
      account.tensors.push_back({graph.values[value].name, code.module,
                                 code.kind == Graph::Node::Kind::weight, exponent, headroom,
                                 after});
    }
    const Conversion::Edit& edit = conversion.edits[index];
    const auto add = [&](size_t value, double factor, at::ScalarType dtype) {
      account.multiplications.push_back({graph.values[value].name, code.module, code.op_name(),
                                         factor, std::string(limits(dtype).name)});
    };
    for (const Conversion::Shift& shift : edit.shifts) {
      if (shift.shared && !made.emplace(shift.value, shift.dtype, shift.factors).second) continue;
      for (const double factor : shift.factors) add(shift.value, factor, shift.dtype);
    }
    if (edit.lift != 0) add(code.args.at(0).at(0), std::exp2(edit.lift), edit.dtype);
  }
  return account;
}

}  // namespace halfwatch::detail
