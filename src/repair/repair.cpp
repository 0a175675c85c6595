// Ranges, constants and positions say what must be wide. If the program that is written from that
// throws, has a finding or is too far off, everything is made wide and then pruned.

#include <ATen/TensorOperators.h>
#include <fmt/format.h>
#include <halfwatch/detail/repair.h>

#include <algorithm>
#include <ranges>
#include <span>

#include "core/cause.h"
#include "core/summary.h"
#include "remedy/distance.h"
#include "remedy/search.h"
#include "render/words.h"
#include "repair/account.h"
#include "repair/growth.h"
#include "repair/needs.h"
#include "repair/outliers.h"
#include "repair/rescaler.h"
#include "scan/tensor.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

/// The same op in each layer is always tried as a whole, and layer by layer within this.
constexpr int kMostPasses = 100;

/// A loss of range is harmless if, in fp32, it moves no element by more than this share of the
/// tolerance.
constexpr double kHarmlessShare = 0.1;

Tensors copied(Tensors tensors) {
  const NoHookGuard no_hook;
  for (at::Tensor& tensor : tensors) tensor = tensor.clone();  // the program may write it again
  return tensors;
}

/// The fp32 outputs, by the number of the input.
using Truth = std::map<size_t, Tensors>;

bool has_nan(const Tensors& outputs) {
  const NoHookGuard no_hook;
  return std::ranges::any_of(
      outputs, [](const at::Tensor& output) { return output.isnan().any().item<bool>(); });
}

}  // namespace

class Narrowing {
 public:
  Narrowing(const Program& program, Repair& repair, const Room& room)
      : program_(program),
        repair_(repair),
        room_(room),
        facts_(observe()),
        units_(program.graph, facts_),
        widest_(facts_) {}

  void run(bool unfused) {
    Plan& plan = repair_.plan;
    plan.reason = fault_in_fp32();
    if (!plan.reason.empty()) return;
    for (const Units::Node& node : units_.nodes) {
      repair_.returns_mask_ |=
          node.role == Units::Role::store && node.carries_mask && units_.units[node.unit].external;
    }
    chosen_ = needs_of(units_, {}, truth_, unfused);
    allow_for_outliers(unfused);
    std::set<std::string> quiet_rows;
    if (program_.solver) {
      quiet_rows = quiet_rows_that_matter(program_.graph, facts_, room_,
                                          [&](const auto& nodes) { return may_flush(nodes); });
    }
    allow_for_sizes(unfused);
    if (program_.solver) {
      begin_rescaling({harmless_, std::move(quiet_rows), unfused});
    } else {
      current_ = attempt(chosen_, "by range");
    }
    if (!good(current_)) search();
    if (!good(current_)) {
      plan.reason = why_hopeless();
      return;
    }
    if (rescaler_) finish_rescaling();
    repair_.conversion = conversion_of(chosen_);
    plan.verified = true;
    plan.error = current_.off.error;
    account_for(plan, units_, chosen_, precautions_);
    warn_of_margin();
  }

 private:
  struct Trial {
    Deviation off;
    std::string thrown;
    std::string finding;
  };
  using Group = std::vector<size_t>;  // of units

  void report(const std::string& text) {
    const std::string line = fmt::format("halfwatch: pass {}, {}", ++repair_.plan.passes, text);
    repair_.options_.progress(printable(line));
  }

  Facts observe() {
    Observer observer(program_, room_);
    const Runner call = observer.watch();
    for (size_t i = 0; i < program_.inputs; ++i) {
      try {
        truth_[i] = repair_.truth_.emplace_back(copied(call(i)));
      } catch (const std::exception& error) {
        if (interrupts(error)) throw;
        throw Error(
            fmt::format("repair: the fp32 model threw on input {}: {}", i + 1, cause_of(error)));
      }
      if (repair_.truth_.back().empty())
        throw Error("repair: the model returns no tensor, so there is nothing to verify");
    }
    bool has_fp32 = false;
    bool has_others = false;
    for (size_t i = 0; i < program_.graph.nodes.size(); ++i) {
      const Graph::Node& node = program_.graph.nodes[i];
      if (node.kind != Graph::Node::Kind::weight && node.kind != Graph::Node::Kind::input) continue;
      has_fp32 |= observer.facts.values[node.results.at(0)].real;
      has_others |= observer.facts.nodes[i].other_floats;
    }
    if (has_others && !has_fp32)
      throw Error("repair: the model has no weight or input in fp32; give the fp32 original");
    report("in fp32");
    return std::move(observer.facts);
  }

  [[nodiscard]] std::string fault_in_fp32() const {
    for (const auto& [i, outputs] : truth_) {
      if (has_nan(outputs))
        return fmt::format("the fp32 model itself returns NaN for input {}", i + 1);
    }
    return "";
  }

  /// The given inputs follow each other, and each that is made up meets the program's first state.
  [[nodiscard]] Runner on_all(const std::function<Runner()>& start) const {
    const bool has_state = std::ranges::any_of(
        units_.units, [](const Units::Unit& unit) { return unit.weight && !unit.only_weight(); });
    return [=, this, given = start()](size_t input) {
      Runner call = given;
      if (input >= program_.inputs && has_state) unwatched([&] { call = start(); });
      return call(input);
    };
  }

  /// Of each input in fp32. Empty if the program throws.
  Truth outputs_under(Observer& observer) {
    Truth outputs;
    try {
      const Runner call = on_all([&] { return observer.watch(); });
      for (const size_t i : std::views::keys(truth_)) outputs[i] = copied(call(i));
    } catch (const std::exception& error) {
      if (interrupts(error)) throw;
      return {};
    }
    return outputs;
  }

  bool gives(const Truth& truth, Experiment experiment) {
    Observer observer(program_, room_, std::move(experiment));
    return std::ranges::equal(
        outputs_under(observer), truth, [&](const auto& got, const auto& want) {
          const NoHookGuard no_hook;
          return furthest(got.second, want.second, &Distance::relative_largest) <=
                 kHarmlessShare * repair_.options_.tolerance;
        });
  }

  Reasons needs_of(const Units& units, const Experiment::Planted& planted, const Truth& truth,
                   bool unfused) {
    std::set<size_t> spared;
    return find_needs(units, room_, unfused, [&](const std::set<size_t>& nodes) {
      const auto needed = [&](size_t node) { return chosen_.contains(units.nodes[node].unit); };
      if (std::ranges::any_of(nodes, needed)) return false;
      Experiment experiment{planted, spared};
      experiment.squeezed.insert(nodes.begin(), nodes.end());
      const bool harmless = gives(truth, experiment);
      report(fmt::format("in fp32, with {} {} short of range: {}", nodes.size(),
                         program_.graph.nodes[*nodes.begin()].short_name(),
                         harmless ? "harmless" : "harmful"));
      if (harmless) spared = std::move(experiment.squeezed);
      if (harmless) harmless_.insert(nodes.begin(), nodes.end());
      return harmless;
    });
  }

  void allow_for_outliers(bool unfused) {
    const Experiment::Planted planted = outliers_to_plant(program_.graph, facts_, room_);
    if (planted.empty() || room_.margin == 1) return;
    Observer observer(program_, room_, {.planted = planted});
    const Truth truth = outputs_under(observer);
    report(fmt::format("in fp32, with outliers planted in {} matmuls", planted.size()));
    widest_ = with_ranges_of(facts_, observer.facts);
    for (const auto& [unit, why] :
         needs_of(Units(program_.graph, widest_), planted, truth, unfused)) {
      if (chosen_.try_emplace(unit).second) precautions_.insert(unit);
    }
  }

  /// Runs an input of repair's own making in fp32. Absent, with a warning, if that fails.
  std::optional<Tensors> try_size(Observer& observer, size_t input, const std::string& what) {
    std::string failure = "returns NaN";
    try {
      Tensors outputs = copied(observer.watch()(input));
      if (!has_nan(outputs)) return outputs;
    } catch (const std::exception& error) {
      if (interrupts(error)) throw;
      failure = "throws: " + cause_of(error);
    }
    repair_.plan.warnings.push_back(
        fmt::format("{} is not covered, since on a given input that is cut or repeated to fit, the "
                    "fp32 model {}",
                    what, failure));
    return std::nullopt;
  }

  /// Marks the nodes that grow with the free sizes, if the program runs at other sizes.
  void find_growth(Facts& facts, bool unfused) {
    std::vector<Facts> steps;
    for (size_t step = 0; step < kSteps; ++step) {
      Observer observer(program_, room_);
      if (!try_size(observer, program_.inputs + program_.limits.size() + step,
                    "another " + program_.free_sizes)) {
        return;
      }
      steps.push_back(std::move(observer.facts));
    }
    report("in fp32, on inputs of growing size");
    mark_growth(facts, units_, steps, unfused);
    repair_.plan.covered.push_back(covered_by_growth(program_.free_sizes));
  }

  void allow_for_sizes(bool unfused) {
    repair_.plan.covered.push_back(covered_by_inputs(program_.inputs));
    if (program_.free_sizes.empty()) return;
    Facts wider = facts_;
    bool beyond = program_.beyond_limits;
    for (size_t i = 0; i < program_.limits.size(); ++i) {
      Observer observer(program_, room_);
      auto outputs = try_size(observer, program_.inputs + i, program_.limits[i]);
      report("in fp32, with " + program_.limits[i]);
      beyond |= !outputs;
      if (!outputs) continue;
      truth_[program_.inputs + i] = std::move(*outputs);
      wider = with_ranges_of(std::move(wider), observer.facts);
      repair_.plan.covered.push_back(program_.limits[i]);
    }
    if (beyond) find_growth(wider, unfused);
    chosen_.merge(further_needs(Units(program_.graph, wider), room_, unfused, harmless_));
    widest_ = with_ranges_of(std::move(widest_), wider);
  }

  bool may_flush(const std::set<size_t>& nodes) {
    Observer observer(program_, room_, {.flushed = nodes});
    Truth outputs = outputs_under(observer);
    Deviation off;
    for (const auto& [i, truth] : truth_)
      off.add(outputs[i], truth, room_.dtype, repair_.returns_mask_, "");
    const double allowed = kHarmlessShare * repair_.options_.tolerance;
    const bool harmless = off.within(allowed, allowed);
    report(fmt::format("in fp32, with quiet rows rounded at {} of the ops: {}", nodes.size(),
                       harmless ? "harmless" : "harmful"));
    return harmless;
  }

  void begin_rescaling(Allowances allowances) {
    rescaler_ =
        std::make_unique<Rescaler>(program_, std::move(widest_), room_, std::move(allowances));
    chosen_ = rescaler_->begin([&](const Reasons& wide, std::string_view purpose) {
      current_ = attempt(wide, purpose);
      return Rescaler::Outcome{good(current_), !current_.finding.empty()};
    });
  }

  void finish_rescaling() {
    rescaler_->finish(chosen_, [&](const Reasons& wide, std::string_view purpose) {
      const Trial trial = attempt(wide, purpose);
      if (good(trial)) current_ = trial;
      return Rescaler::Outcome{good(trial), !trial.finding.empty()};
    });
    repair_.plan.rescaling = rescaler_->scaled().account(conversion_of(chosen_), facts_);
  }

  [[nodiscard]] Conversion conversion_of(const Reasons& chosen) const {
    return rescaler_ ? rescaler_->scaled().conversion(chosen)
                     : units_.conversion(units_.complete(chosen), room_);
  }

  [[nodiscard]] std::string made_up(size_t input) const {
    return input < program_.inputs ? "" : program_.limits[input - program_.inputs];
  }

  Trial attempt(const Reasons& chosen, std::string_view purpose) {
    Trial trial;
    try {
      const Conversion conversion = conversion_of(chosen);
      const Runner call = on_all([&] { return program_.written(conversion); });
      for (const auto& [i, truth] : truth_) {
        // The largest take longest, and can only confirm a failure.
        if (i >= program_.inputs &&
            (!at_limits_ || !trial.off.within(repair_.options_.tolerance, aim_)))
          break;
        const auto [outputs, seen] = halfwatch::run([&, i = i] { return call(i); });
        trial.off.add(outputs, truth, room_.dtype, repair_.returns_mask_, made_up(i));
        if (const auto& first = seen.first(); first && trial.finding.empty())
          trial.finding = cause_in(*first);
      }
    } catch (const std::exception& error) {
      if (interrupts(error)) throw;
      trial.thrown = cause_of(error);
    }
    report(fmt::format("{}: {} in fp32, {}", purpose, chosen.size(), outcome(trial)));
    return trial;
  }

  [[nodiscard]] std::string outcome(const Trial& trial) const {
    if (!trial.thrown.empty()) return "it throws: " + trial.thrown;
    if (heeds_findings_ && !trial.finding.empty()) return "there is " + trial.finding;
    return trial.off.text();
  }

  [[nodiscard]] bool good(const Trial& trial) const {
    return trial.thrown.empty() && trial.off.within(repair_.options_.tolerance, aim_) &&
           (!heeds_findings_ || trial.finding.empty());
  }

  void search() {
    std::map<std::string, Group> by_key;
    Reasons all = chosen_;
    for (size_t unit = 0; unit < units_.units.size(); ++unit) {
      if (!units_.is_free(unit) || !all.try_emplace(unit).second) continue;
      by_key[key_of(program_.graph.nodes[units_.units[unit].writers[0]])].push_back(unit);
    }
    aim_ = repair_.options_.tolerance;
    const Trial widest = attempt(all, "everything");
    aim_ = aim_for(room_.dtype, repair_.options_.tolerance, widest.off.error);
    if (!widest.finding.empty()) {
      heeds_findings_ = false;
      repair_.plan.warnings.push_back("even with every op in fp32 there is " + widest.finding);
    }
    // Under the new aim, it may get as far as the made-up inputs.
    if (good(current_) && truth_.size() > program_.inputs) current_ = attempt(chosen_, "by range");
    if (good(current_)) return;
    current_ = widest;
    if (!good(current_)) return;

    std::vector<Group> groups;
    groups.reserve(by_key.size());
    for (auto& [key, group] : by_key) groups.push_back(std::move(group));
    // What costs most to keep gets the first claim on the tolerance. Neighbours stay together.
    std::ranges::sort(groups, {}, [&](const Group& group) {
      return std::pair(-cost_of(group), units_.units[group[0]].writers[0]);
    });
    // The limits take longest to run, and seldom change the outcome.
    at_limits_ = false;
    chosen_ = all;
    prune_all(groups);
    at_limits_ = true;
    if (truth_.size() == program_.inputs || good(attempt(chosen_, "at the limits"))) return;
    chosen_ = std::move(all);
    current_ = widest;
    prune_all(groups);
  }

  void prune_all(const std::vector<Group>& groups) {
    const auto costly =
        std::ranges::count_if(groups, [&](auto& group) { return cost_of(group) > 0; });
    prune(std::span(groups).first(costly), /*limited=*/false);
    prune(std::span(groups).subspan(costly), /*limited=*/false);
    for (const Group& group : groups) {
      if (group.size() == 1 || !chosen_.contains(group[0])) continue;
      std::vector<Group> layers;
      for (const size_t unit : group) layers.push_back({unit});
      prune(layers, /*limited=*/true, /*known_to_fail=*/true);
    }
  }

  [[nodiscard]] double cost_of(const Group& group) const {
    double cost = 0;
    for (const size_t unit : group) {
      for (const size_t writer : units_.units[unit].writers)
        cost += facts_.nodes[writer].work + (units_.nodes[writer].reads_weights ? 1 : 0);
    }
    return cost;
  }

  /// Makes the groups narrow if that is good; else tries each half.
  void prune(std::span<const Group> groups, bool limited, bool known_to_fail = false) {
    if (groups.empty() || (limited && repair_.plan.passes >= kMostPasses)) return;
    if (!known_to_fail) {
      Reasons rest = chosen_;
      for (const Group& group : groups) {
        for (const size_t unit : group) rest.erase(unit);
      }
      const Trial trial = attempt(rest, "pruning");
      if (good(trial)) {
        chosen_ = std::move(rest);
        current_ = trial;
        return;
      }
      for (const Group& group : groups) {
        for (const size_t unit : group)
          chosen_[unit] = fmt::format("in {}, {}", room_.format->name, outcome(trial));
      }
    }
    if (groups.size() == 1) return;
    const auto first = groups.first(groups.size() / 2);
    prune(first, limited);
    const bool all_went =
        std::ranges::none_of(first, [&](const Group& group) { return chosen_.contains(group[0]); });
    prune(groups.subspan(first.size()), limited, all_went);
  }

  [[nodiscard]] bool has_narrow_edges() const {
    return std::ranges::any_of(program_.graph.values, &Graph::Value::external);
  }

  /// The largest magnitude that the caller gives or gets narrow, and the words for it.
  [[nodiscard]] std::pair<double, std::string> external_peak() const {
    double in = 0;
    double out = 0;
    if (!has_narrow_edges()) return {0, ""};
    for (size_t i = 0; i < units_.nodes.size(); ++i) {
      const Spread& range = facts_.nodes[i].result;
      if (program_.graph.nodes[i].kind == Graph::Node::Kind::input && !units_.nodes[i].carries_mask)
        in = std::max(in, range.peak());
    }
    const NoHookGuard no_hook;
    std::string where;
    for (const auto& [i, outputs] : truth_) {
      for (const at::Tensor& output : outputs) {
        if (output.scalar_type() != at::kFloat) continue;
        const Stats seen = stats(output);
        const double largest = repair_.returns_mask_ ? seen.max : peak(seen);
        if (!(largest > out)) continue;
        out = largest;
        where = made_up(i).empty() ? "" : " with " + made_up(i);
      }
    }
    return in > out ? std::pair(in, "an input reaches " + number(in))
                    : std::pair(out, "the result reaches " + number(out) + where);
  }

  std::string why_hopeless() {
    const Limits& format = *room_.format;
    if (const auto [largest, what] = external_peak(); largest > format.max)
      return fmt::format("{}, which does not fit {}; scale it, or use bf16", what, format.name);
    if (!gives(truth_, {})) {
      return "two runs in fp32 disagree: the model does not repeat itself, as with dropout or "
             "sampling; save it in eval mode";
    }
    const std::string edges =
        has_narrow_edges() ? fmt::format(" and only the inputs and results in {},", format.name)
                           : "";
    return fmt::format("with every op in fp32,{} {}; the tolerance is {}%", edges,
                       outcome(current_), number(100 * repair_.options_.tolerance));
  }

  void warn_of_margin() {
    if (const auto [largest, what] = external_peak(); largest > room_.most) {
      repair_.plan.warnings.push_back(
          fmt::format("{}, which leaves less than the margin in {}", what, room_.format->name));
    }
  }

  const Program& program_;
  Repair& repair_;
  const Room& room_;
  Truth truth_;
  Facts facts_;
  Units units_;
  Facts widest_;  // with planted outliers, and at other sizes
  Reasons chosen_;
  std::unique_ptr<Rescaler> rescaler_;
  std::set<size_t> precautions_;  // the units that only a planted outlier needs
  std::set<size_t> harmless_;     // the nodes that may leave the range
  Trial current_;
  double aim_ = aim_for(room_.dtype, repair_.options_.tolerance);
  bool heeds_findings_ = true;
  bool at_limits_ = true;  // trials run the made-up inputs too
};

Repair::Repair(const Program& program, at::ScalarType dtype, RepairOptions options, bool unfused)
    : options_(std::move(options)) {
  check_repair(dtype, options_, program.inputs);
  if (program.solver && dtype != at::kHalf)
    throw Error("repair: rescaling is for fp16; bf16 has the range of fp32 already");
  if (!options_.progress) options_.progress = print_to_terminal;
  const Room room(dtype, options_.margin_bits);
  plan.dtype = room.format->name;
  const NoAutocast as_written;
  Narrowing(program, *this, room).run(unfused);
}

void Repair::verify(const Runner& written, std::string_view what) {
  plan.verified = false;
  Deviation off;
  for (size_t i = 0; i < truth_.size(); ++i) {
    try {
      off.add(written(i), truth_[i], conversion.narrow, returns_mask_);
    } catch (const std::exception& thrown) {
      if (interrupts(thrown)) throw;
      plan.reason = fmt::format("{} throws on input {}: {}", what, i + 1, cause_of(thrown));
      return;
    }
  }
  plan.error = off.error;
  plan.verified = off.within(options_.tolerance, options_.tolerance);
  if (plan.verified) return;
  plan.reason = fmt::format("in {}, {}; the tolerance is {}%", what, off.text(),
                            number(100 * options_.tolerance));
}

void Repair::check() const {
  if (!plan.verified) throw Error(fmt::format("no repair for {}: {}", plan.dtype, plan.reason));
}

}  // namespace halfwatch::detail
