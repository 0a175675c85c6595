#include "repair/rescaler.h"

#include <algorithm>

namespace halfwatch::detail {
namespace {

std::string unserved(const std::string& why) {
  return why.empty() ? why : "no scale serves: " + why;
}

}  // namespace

std::set<std::string> quiet_rows_that_matter(const Graph& graph, const Facts& facts,
                                             const Room& room, Harmless may_flush) {
  std::map<std::string, std::set<size_t>> groups;
  std::set<size_t> all;
  const auto is_quiet = [&](size_t value) { return facts.values[value].quietest < room.least; };
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (std::ranges::none_of(graph.nodes[i].results, is_quiet)) continue;
    groups[key_of(graph.nodes[i])].insert(i);
    all.insert(i);
  }
  if (all.empty() || may_flush(all)) return {};
  std::set<std::string> keys;
  std::set<size_t> spared;
  for (auto& [key, nodes] : groups) {
    nodes.insert(spared.begin(), spared.end());
    if (nodes != all && may_flush(nodes)) {
      spared = std::move(nodes);
    } else {
      keys.insert(key);
    }
  }
  return keys;
}

Rescaler::Rescaler(const Program& program, Facts facts, const Room& room, Allowances allowances)
    : program_(program),
      facts_(std::move(facts)),
      room_(room),
      allowances_(std::move(allowances)),
      unscalable_(needs_at_any_scale(Units(program.graph, facts_), room)) {}

Reasons Rescaler::solve(Reasons wide) {
  scaled_ =
      std::make_unique<Scaled>(program_.graph, facts_, room_, allowances_, wide, program_.solver);
  const Units& units = scaled_->units();
  const std::vector<bool> is_wide = units.complete(wide);
  for (const auto& [unit, why] :
       further_needs(units, room_, allowances_.unfused, allowances_.harmless)) {
    if (!is_wide[unit]) wide.try_emplace(unit, unserved(why));
  }
  return wide;
}

Reasons Rescaler::begin(Attempt attempt) {
  Reasons chosen = solve(unscalable_);
  const Outcome outcome = attempt(chosen, "rescaled");
  if ((outcome.good && chosen.size() == unscalable_.size()) || allowances_.harmless.empty())
    return chosen;
  // To let a harmless overflow be saves multiplications, but it may be a finding all the same, and
  // its operands stay unscaled.
  std::unique_ptr<Scaled> first = std::move(scaled_);
  allowances_.fit_all = true;
  if (Reasons wide = solve(unscalable_); outcome.has_finding || wide.size() < chosen.size()) {
    attempt(wide, "rescaled with no overflow");
    return wide;
  }
  allowances_.fit_all = false;
  scaled_ = std::move(first);
  return chosen;
}

void Rescaler::finish(Reasons& chosen, Attempt attempt) {
  if (chosen.size() == unscalable_.size()) return;
  for (const auto& [unit, why] : scaled_->too_wide()) {
    if (chosen.contains(unit) && !unscalable_.contains(unit)) chosen[unit] = unserved(why);
  }
  std::unique_ptr<Scaled> first = std::move(scaled_);
  if (solve(chosen).size() > chosen.size() || !attempt(chosen, "rescaled again").good)
    scaled_ = std::move(first);
}

}  // namespace halfwatch::detail
