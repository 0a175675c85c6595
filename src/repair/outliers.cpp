#include "repair/outliers.h"

#include <algorithm>

#include "repair/needs.h"

namespace halfwatch::detail {

Experiment::Planted outliers_to_plant(const Graph& graph, const Facts& facts, const Room& room) {
  const bool fits = std::ranges::all_of(facts.nodes, [&](const Facts::Node& node) {
    // Elsewhere, what is far below zero may be a mask.
    return (node.work > 0 ? node.result.peak() : node.result.max) <= room.most;
  });
  if (fits) return {};
  std::map<std::pair<std::string, int64_t>, std::vector<size_t>> alike;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (facts.nodes[i].matrix > 0)
      alike[{key_of(graph.nodes[i]), facts.nodes[i].matrix}].push_back(i);
  }
  Experiment::Planted planted;
  for (const auto& [key, nodes] : alike) {
    double largest = 0;
    for (const size_t node : nodes) largest = std::max(largest, facts.nodes[node].outlier);
    for (const size_t node : nodes) {
      if (facts.nodes[node].result.peak() < largest) planted.emplace(node, largest);
    }
  }
  return planted;
}

Facts with_ranges_of(Facts facts, const Facts& more) {
  for (size_t i = 0; i < facts.values.size(); ++i) {
    Facts::Value& value = facts.values[i];
    value.range.cover(more.values[i].range);
    value.quietest = std::min(value.quietest, more.values[i].quietest);
    value.quietest_in_range = std::min(value.quietest_in_range, more.values[i].quietest_in_range);
  }
  for (size_t i = 0; i < facts.nodes.size(); ++i) {
    Facts::Node& node = facts.nodes[i];
    if (node.calls == 0 || more.nodes[i].calls == 0) continue;
    node.result.cover(more.nodes[i].result);
    for (size_t position = 0; position < node.args.size(); ++position)
      node.args[position].range.cover(more.nodes[i].args[position].range);
    node.inner = std::max(node.inner, more.nodes[i].inner);
    node.grows |= more.nodes[i].grows;
  }
  return facts;
}

}  // namespace halfwatch::detail
