#include "repair/needs.h"

#include <fmt/format.h>
#include <halfwatch/detail/verify.h>

#include <algorithm>

#include "core/thresholds.h"
#include "remedy/advice.h"
#include "render/words.h"
#include "repair/own_casts.h"

namespace halfwatch::detail {
namespace {

class Needs {
 public:
  Needs(const Units& units, const Room& room) : units_(units), room_(room) {}

  /// A value that does not fit makes its writer and its readers wide, unless it does no harm.
  void from_ranges(Harmless harmless) {
    std::map<std::string, std::set<size_t>> groups;
    for (size_t i = 0; i < units_.nodes.size(); ++i) {
      if (!misfit(facts(i).result, units_.nodes[i].carries_mask).empty())
        groups[key_of(code(i))].insert(i);
    }
    std::map<std::string, bool> verdicts;
    std::map<size_t, bool> excused;  // by unit
    for (size_t i = 0; i < units_.nodes.size(); ++i) {
      const Units::Node& node = units_.nodes[i];
      if (node.role == Units::Role::none || node.role == Units::Role::view) continue;
      const bool inherits = reads_misfit(i, excused);
      const std::string why = misfit(facts(i).result, node.carries_mask);
      if (why.empty()) continue;
      bool spared = false;
      if (!inherits && !node.carries_mask) {
        const auto [verdict, untried] = verdicts.try_emplace(key_of(code(i)));
        if (untried) verdict->second = harmless(groups[verdict->first]);
        spared = verdict->second;
      }
      excused.try_emplace(node.unit, true).first->second &= spared;
      if (!spared) need(i, fmt::format("{} {}", code(i).short_name(), why));
    }
  }

  void from_insides() {
    for (size_t i = 0; i < units_.nodes.size(); ++i) {
      if (facts(i).inner <= room_.most) continue;
      need(i, fmt::format("{}{} may reach {} inside", code(i).onnx ? "" : "unfused, ",
                          code(i).short_name(), number(facts(i).inner)));
    }
  }

  void from_growth() {
    for (size_t i = 0; i < units_.nodes.size(); ++i) {
      if (!facts(i).grows) continue;
      need(i, fmt::format("{} grows with the size of the input", code(i).short_name()));
      for (const size_t reader : units_.units[units_.nodes[i].unit].readers) need(reader, "");
    }
  }

  void from_own_casts() {
    for (const size_t node : behind_own_casts(units_)) need(node, "the model casts to fp32 here");
  }

  void from_numbers() {
    for (size_t i = 0; i < units_.nodes.size(); ++i) {
      const Op& op = *code(i).op;
      const Units::Node& node = units_.nodes[i];
      if (node.role != Units::Role::compute && node.role != Units::Role::compare) continue;
      for (size_t position = 0; position < facts(i).args.size(); ++position) {
        const double given = facts(i).args[position].number.value_or(0);
        const double size = std::abs(given);
        if (size == 0 || !std::isfinite(size) ||
            std::ranges::count(node.mask_numbers, position) > 0)
          continue;
        const bool vanishes = op.is(kAdds | kGuards) && size <= room_.format->min_subnormal / 2;
        const bool blurs = op.is(kProduct) && size < room_.format->min_normal;
        if (size <= room_.format->max && !vanishes && !blurs) continue;
        need(i, fmt::format("{}'s constant {} does not fit {}", code(i).short_name(), number(given),
                            room_.format->name));
        if (vanishes) follow_epsilon(node.unit);
      }
    }
  }

  /// Positions are exact only so far, 2048 in fp16, and the inputs may have been short. So what is
  /// made from integers and weights alone is wide on its way to an op that needs all its digits.
  void from_positions() {
    std::set<size_t> counting;  // units
    for (size_t i = 0; i < units_.nodes.size(); ++i) {
      const Units::Node& node = units_.nodes[i];
      const Op& op = *code(i).op;
      bool counts = std::ranges::any_of(facts(i).args, &Facts::Argument::indices) ||
                    std::ranges::none_of(facts(i).args, &Facts::Argument::tensor);
      bool reads_data = false;
      for (const Units::Operand& operand : node.operands) {
        const size_t from = units_.unit_of(operand.value);
        counts |= operand.read && counting.contains(from);
        reads_data |= operand.read && !counting.contains(from) && !units_.units[from].only_weight();
      }
      const bool simple =
          node.operands.empty() || op.is(kPointwise | kMoves) || facts(i).outer_product;
      const bool computes = node.role == Units::Role::compute || node.role == Units::Role::native ||
                            node.role == Units::Role::compare || node.role == Units::Role::store;
      if (!counts || reads_data || !computes || !(simple || node.role == Units::Role::store))
        continue;
      if (op.is(kNeedsDigits) || (op.is(kCasts) && node.role == Units::Role::compare)) {
        const std::string why =
            fmt::format("it computes with positions, of which {} cannot tell all apart past {}",
                        room_.format->name, number(2 / room_.format->epsilon));
        widen_back(i, why, [&](size_t unit) { return counting.contains(unit); });
      } else {
        counting.insert(node.unit);
      }
    }
  }

  /// A narrow mask would not outweigh the wide scores that it is put on.
  void widen_masks() {
    for (size_t i = 0; i < units_.nodes.size(); ++i) {
      if (!applies_mask(i) || !reasons.contains(units_.nodes[i].unit)) continue;
      widen_back(i, "", [&](size_t unit) { return units_.units[unit].mask; });
    }
  }

  Reasons reasons;

 private:
  [[nodiscard]] const Graph::Node& code(size_t node) const { return units_.graph.nodes[node]; }
  [[nodiscard]] const Facts::Node& facts(size_t node) const { return units_.facts.nodes[node]; }
  [[nodiscard]] bool applies_mask(size_t node) const {
    return units_.nodes[node].carries_mask || code(node).op->is(kAttention);
  }

  void need(size_t node, const std::string& why) {
    const size_t unit = units_.nodes[node].unit;
    if (!units_.is_free(unit)) return;
    if (std::string& reason = reasons[unit]; reason.empty()) reason = why;
  }

  /// What is wrong with the range, as in "reaches 70000, ...", or nothing.
  [[nodiscard]] std::string misfit(const Spread& range, bool mask) const {
    const double largest = mask ? range.max : range.peak();
    const Limits& format = *room_.format;
    if (largest > format.max) {
      return fmt::format("reaches {}, {}x the {} limit", number(largest),
                         number(largest / format.max), format.name);
    }
    if (largest > room_.most) {
      return fmt::format("reaches {}, only {:.2g} bits below the {} limit", number(largest),
                         std::log2(format.max / largest), format.name);
    }
    if (range.faintest >= room_.least) return "";
    return fmt::format("stays below {}, and {} loses digits below {}", number(range.faintest),
                       format.name, number(format.min_normal));
  }

  bool reads_misfit(size_t index, const std::map<size_t, bool>& excused) {
    bool found = false;
    const Units::Node& node = units_.nodes[index];
    for (const Units::Operand& operand : node.operands) {
      const size_t from = units_.unit_of(operand.value);
      const auto excuse = excused.find(from);
      if (!operand.read || from == node.unit || (excuse != excused.end() && excuse->second))
        continue;
      const Spread& range = facts(index).args[operand.position].range;
      const bool mask = units_.units[from].mask;
      if (const std::string why = misfit(range, mask); !why.empty()) {
        need(index, fmt::format("{} reads {} that {}", code(index).short_name(),
                                units_.units[from].only_weight() ? "a weight" : "a value", why));
        found = true;
      } else if (const double largest = range.peak();
                 node.carries_mask && !mask && largest * kMaskOutweighs > room_.most) {
        need(index, fmt::format("a mask in {} would not outweigh scores of {}", room_.format->name,
                                number(largest)));
      }
    }
    return found;
  }

  /// An epsilon counts only where the data is zero, which the inputs may not show. It stays wide
  /// up to the op that it guards: a logarithm, or the first that has a second tensor.
  void follow_epsilon(size_t unit) {
    std::vector<size_t> pending{unit};
    std::set<size_t> done{unit};
    while (!pending.empty()) {
      const Units::Unit& from = units_.units[pending.back()];
      pending.pop_back();
      for (const size_t reader : from.readers) {
        need(reader, "");
        const Units::Node& node = units_.nodes[reader];
        const Op& op = *code(reader).op;
        const bool passes = op.is(kProduct | kPole) && !op.name.starts_with("aten::log");
        if (node.operands.size() == 1 && passes && done.insert(node.unit).second)
          pending.push_back(node.unit);
      }
    }
  }

  /// The node, and the writers of what it reads, for as long as those units pass the test.
  void widen_back(size_t index, const std::string& why, c10::function_ref<bool(size_t)> passes) {
    std::vector<size_t> pending{index};
    std::set<size_t> done;
    while (!pending.empty()) {
      const size_t node = pending.back();
      pending.pop_back();
      need(node, why);
      for (const Units::Operand& operand : units_.nodes[node].operands) {
        const size_t from = units_.unit_of(operand.value);
        if (!operand.read || !passes(from) || !done.insert(from).second) continue;
        std::ranges::copy(units_.units[from].writers, std::back_inserter(pending));
      }
    }
  }

  const Units& units_;
  const Room& room_;
};

}  // namespace

bool needs_digits(std::string_view op) {
  op = without_namespace(op);
  if (op.ends_with('_')) op.remove_suffix(1);
  return (facts_of(op) & kNeedsDigits) != 0;
}

std::string key_of(const Graph::Node& node) {
  return fmt::format("{} {} {} {}", node.op_name(), without_numbers(node.module), node.source,
                     node.onnx ? node.onnx->neighbours : "");
}

Reasons find_needs(const Units& units, const Room& room, bool unfused, Harmless harmless) {
  Needs needs(units, room);
  needs.from_ranges(harmless);
  if (unfused) needs.from_insides();
  needs.widen_masks();
  needs.from_numbers();
  needs.from_positions();
  needs.from_growth();
  if (!units.facts.to_rescale) needs.from_own_casts();
  return std::move(needs.reasons);
}

Reasons further_needs(const Units& units, const Room& room, bool unfused,
                      const std::set<size_t>& harmless) {
  return find_needs(units, room, unfused, [&](const std::set<size_t>& nodes) {
    return std::ranges::any_of(nodes, [&](size_t node) { return harmless.contains(node); });
  });
}

Reasons needs_at_any_scale(const Units& units, const Room& room) {
  Needs needs(units, room);
  needs.from_positions();
  needs.from_growth();
  return std::move(needs.reasons);
}

}  // namespace halfwatch::detail
