#include "repair/account.h"

#include <fmt/format.h>
#include <halfwatch/detail/verify.h>

#include <algorithm>

#include "remedy/advice.h"

namespace halfwatch::detail {
namespace {

std::string why_fixed(const Graph::Node& code, const Facts::Node& seen) {
  if (code.onnx && !code.onnx->why_fixed.empty()) return code.onnx->why_fixed;
  if (seen.other_floats || (code.returns_view && !code.op->is(kCustom)))
    return fmt::format("{} mixes fp32 with another number format", code.short_name());
  return fmt::format("halfwatch does not know what {} does inside", code.short_name());
}

/// Absent if no node has any of that amount.
template <class Amount>
std::optional<double> narrow_share(const Units& units, const std::vector<bool>& wide,
                                   Amount Facts::Node::* amount) {
  double all = 0;
  double narrow = 0;
  for (size_t i = 0; i < units.nodes.size(); ++i) {
    const Graph::Node& code = units.graph.nodes[i];
    // What gives a narrow op its size, as the scales of a Resize do, is no weight.
    const auto is_wide = [&](size_t reader) { return wide[units.nodes[reader].unit]; };
    if (code.kind == Graph::Node::Kind::weight &&
        units.graph.values[code.results.at(0)].stays_wide &&
        std::ranges::none_of(units.units[units.nodes[i].unit].readers, is_wide)) {
      continue;
    }
    const auto size = static_cast<double>(units.facts.nodes[i].*amount);
    all += size;
    narrow += wide[units.nodes[i].unit] ? 0 : size;
  }
  return all > 0 ? std::optional(narrow / all) : std::nullopt;
}

void warn_of_branches(Plan& plan, const Units& units) {
  const auto seen = [&](const Units::Operand& operand) {
    return units.facts.values[operand.value].seen;
  };
  for (size_t i = 0; i < units.nodes.size(); ++i) {
    const Units::Node& node = units.nodes[i];
    if (node.role != Units::Role::fixed || units.facts.nodes[i].calls > 0 ||
        std::ranges::none_of(node.operands, seen)) {
      continue;
    }
    const Graph::Node& code = units.graph.nodes[i];
    const std::string& source = code.onnx ? code.onnx->name : code.source;
    plan.warnings.push_back(
        fmt::format("branches that no input took stay in fp32, and are not verified{}{}",
                    source.empty() ? "" : "; the first is at ", source));
    return;
  }
}

}  // namespace

void account_for(Plan& plan, const Units& units, const Reasons& chosen,
                 const std::set<size_t>& precautions) {
  const std::vector<bool> wide = units.complete(chosen);
  std::vector<Kept> kept;
  std::set<std::string> modules;
  std::set<std::pair<std::string, std::string>> listed;
  for (size_t i = 0; i < units.nodes.size(); ++i) {
    const Graph::Node& code = units.graph.nodes[i];
    const Facts::Node& seen = units.facts.nodes[i];
    const Units::Node& node = units.nodes[i];
    modules.insert(code.module);
    const auto reason = chosen.find(node.unit);
    const bool fixed = node.role == Units::Role::fixed;
    const bool computes = fixed || node.role == Units::Role::compute ||
                          (node.role == Units::Role::compare && reason != chosen.end());
    if (!computes || !wide[node.unit] || seen.calls == 0) continue;
    std::string why = reason == chosen.end() ? "" : reason->second;
    if (!code.results.empty() && units.graph.values[code.results[0]].stays_wide)
      why = "a size is rounded from it, so any error may give another size";
    kept.push_back({code.module, code.op_name(), code.source, fixed ? why_fixed(code, seen) : why,
                    precautions.contains(node.unit)});
    if (code.onnx) {
      plan.entries.push_back({code.onnx->name, code.op_name()});
    } else if (code.op->handle && listed.emplace(code.module, code.op->name).second) {
      plan.entries.push_back({code.module, code.op->name});
    }
  }
  plan.advice = advise(kept, modules);
  plan.narrow_weights = narrow_share(units, wide, &Facts::Node::weights);
  plan.narrow_matmuls = narrow_share(units, wide, &Facts::Node::work);
  warn_of_branches(plan, units);
}

void account_for_submodules(Plan& plan, const std::vector<std::string>& modules) {
  std::vector<Kept> kept;
  for (const Plan::Submodule& one : plan.submodules.value()) {
    if (!one.wide) continue;
    kept.push_back({one.path, "", "", one.why});
    plan.entries.push_back({one.path, "*"});
  }
  plan.advice = advise(kept, {modules.begin(), modules.end()});
}

}  // namespace halfwatch::detail
