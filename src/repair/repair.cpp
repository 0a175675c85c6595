// Ranges, constants and positions say what must be wide. If the program that is written from that
// throws, has a finding or is too far off, everything is made wide and then pruned.

#include <ATen/TensorOperators.h>
#include <fmt/format.h>
#include <halfwatch/detail/repair.h>

#include <algorithm>
#include <span>

#include "core/cause.h"
#include "core/summary.h"
#include "remedy/distance.h"
#include "remedy/search.h"
#include "render/words.h"
#include "repair/account.h"
#include "repair/needs.h"
#include "repair/outliers.h"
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

std::string percent(double error) {
  return std::isfinite(error) ? number(100 * error) + "%" : "infinitely far";
}

}  // namespace

class Narrowing {
 public:
  Narrowing(const Program& program, Repair& repair, const Room& room)
      : program_(program),
        repair_(repair),
        room_(room),
        facts_(observe()),
        units_(program.graph, facts_) {}

  void run(bool unfused) {
    Plan& plan = repair_.plan;
    plan.reason = fault_in_fp32();
    if (!plan.reason.empty()) return;
    for (const Units::Node& node : units_.nodes) {
      repair_.returns_mask_ |=
          node.role == Units::Role::store && node.carries_mask && units_.units[node.unit].external;
    }
    chosen_ = needs_of(units_, {}, repair_.truth_, unfused);
    allow_for_outliers(unfused);
    current_ = attempt(chosen_, "by range");
    if (!good(current_)) search();
    if (!good(current_)) {
      plan.reason = why_hopeless();
      return;
    }
    repair_.conversion = units_.conversion(units_.complete(chosen_), room_);
    plan.verified = true;
    plan.error = current_.error;
    account_for(plan, units_, chosen_, precautions_);
    warn_of_margin();
  }

 private:
  struct Trial {
    double error = std::numeric_limits<double>::infinity();
    std::string thrown;
    std::string finding;
  };
  using Group = std::vector<size_t>;  // of units

  void report(const std::string& text) {
    const std::string line = fmt::format("halfwatch: pass {}, {}", ++repair_.plan.passes, text);
    repair_.options_.progress(printable(line));
  }

  Facts observe() {
    Observer observer(program_.graph, room_);
    const Runner call = observer.watch(program_);
    for (size_t i = 0; i < program_.inputs; ++i) {
      try {
        repair_.truth_.push_back(copied(call(i)));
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
    const NoHookGuard no_hook;
    for (size_t i = 0; i < program_.inputs; ++i) {
      for (const at::Tensor& output : repair_.truth_[i]) {
        if (output.isnan().any().item<bool>())
          return fmt::format("the fp32 model itself returns NaN for input {}", i + 1);
      }
    }
    return "";
  }

  /// Of each input in fp32. Empty if the program throws.
  std::vector<Tensors> outputs_under(Observer& observer) {
    std::vector<Tensors> outputs;
    try {
      const Runner call = observer.watch(program_);
      for (size_t i = 0; i < program_.inputs; ++i) outputs.push_back(copied(call(i)));
    } catch (const std::exception& error) {
      if (interrupts(error)) throw;
      return {};
    }
    return outputs;
  }

  bool gives(const std::vector<Tensors>& truth, Experiment experiment) {
    Observer observer(program_.graph, room_, std::move(experiment));
    return std::ranges::equal(outputs_under(observer), truth,
                              [&](const auto& got, const auto& want) {
                                const NoHookGuard no_hook;
                                return furthest(got, want, &Distance::relative_largest) <=
                                       kHarmlessShare * repair_.options_.tolerance;
                              });
  }

  Reasons needs_of(const Units& units, const Experiment::Planted& planted,
                   const std::vector<Tensors>& truth, bool unfused) {
    std::set<size_t> spared;
    return find_needs(units, room_, unfused, [&](const std::set<size_t>& nodes) {
      const auto needed = [&](size_t node) { return chosen_.contains(units.nodes[node].unit); };
      if (std::ranges::any_of(nodes, needed)) return false;
      Experiment experiment{planted, spared};
      experiment.squeezed.insert(nodes.begin(), nodes.end());
      const bool harmless = gives(truth, experiment);
      report(fmt::format("in fp32, with {} {} short of range: {}", nodes.size(),
                         program_.graph.nodes[*nodes.begin()].op->short_name(),
                         harmless ? "harmless" : "harmful"));
      if (harmless) spared = std::move(experiment.squeezed);
      return harmless;
    });
  }

  void allow_for_outliers(bool unfused) {
    const Experiment::Planted planted = outliers_to_plant(program_.graph, facts_, room_);
    if (planted.empty() || room_.margin == 1) return;
    Observer observer(program_.graph, room_, {.planted = planted});
    const std::vector<Tensors> truth = outputs_under(observer);
    report(fmt::format("in fp32, with outliers planted in {} matmuls", planted.size()));
    const Facts wider = with_ranges_of(facts_, observer.facts);
    for (const auto& [unit, why] :
         needs_of(Units(program_.graph, wider), planted, truth, unfused)) {
      if (chosen_.try_emplace(unit).second) precautions_.insert(unit);
    }
  }

  Trial attempt(const Reasons& chosen, std::string_view purpose) {
    Trial trial;
    try {
      const Runner call = program_.written(units_.conversion(units_.complete(chosen), room_));
      double error = 0;
      for (size_t i = 0; i < program_.inputs; ++i) {
        const auto [outputs, seen] = halfwatch::run([&] { return call(i); });
        error = std::max(error, repair_.error_of(outputs, i));
        if (const auto& first = seen.first(); first && trial.finding.empty())
          trial.finding = cause_in(*first);
      }
      trial.error = error;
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
    return fmt::format("the result is {} from fp32", percent(trial.error));
  }

  [[nodiscard]] bool good(const Trial& trial) const {
    return trial.error <= repair_.options_.tolerance && (!heeds_findings_ || trial.finding.empty());
  }

  void search() {
    std::map<std::string, Group> by_key;
    Reasons all = chosen_;
    for (size_t unit = 0; unit < units_.units.size(); ++unit) {
      if (!units_.is_free(unit) || !all.try_emplace(unit).second) continue;
      by_key[key_of(program_.graph.nodes[units_.units[unit].writers[0]])].push_back(unit);
    }
    const Trial widest = attempt(all, "everything");
    if (!widest.finding.empty()) {
      heeds_findings_ = false;
      repair_.plan.warnings.push_back("even with every op in fp32 there is " + widest.finding);
      if (good(current_)) return;
    }
    current_ = widest;
    if (!good(current_)) return;
    chosen_ = std::move(all);

    std::vector<Group> groups;
    groups.reserve(by_key.size());
    for (auto& [key, group] : by_key) groups.push_back(std::move(group));
    // What costs most to keep gets the first claim on the tolerance. Neighbours stay together.
    std::ranges::sort(groups, {}, [&](const Group& group) {
      return std::pair(-cost_of(group), units_.units[group[0]].writers[0]);
    });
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

  /// The largest magnitude that the caller gives, and that it gets.
  [[nodiscard]] std::pair<double, double> external_peaks() const {
    double in = 0;
    double out = 0;
    for (size_t i = 0; i < units_.nodes.size(); ++i) {
      const Spread& range = facts_.nodes[i].result;
      if (program_.graph.nodes[i].kind == Graph::Node::Kind::input && !units_.nodes[i].carries_mask)
        in = std::max(in, range.peak());
    }
    const NoHookGuard no_hook;
    for (const Tensors& outputs : repair_.truth_) {
      for (const at::Tensor& output : outputs) {
        if (output.scalar_type() != at::kFloat) continue;
        const Stats seen = stats(output);
        out = std::fmax(out, repair_.returns_mask_ ? seen.max : peak(seen));
      }
    }
    return {in, out};
  }

  std::string why_hopeless() {
    const Limits& format = *room_.format;
    const auto [in, out] = external_peaks();
    if (std::max(in, out) > format.max) {
      return fmt::format("{} reaches {}, which does not fit {}; scale it, or use bf16",
                         in > format.max ? "an input" : "the result",
                         number(in > format.max ? in : out), format.name);
    }
    if (!gives(repair_.truth_, {})) {
      return "two runs in fp32 disagree: the model does not repeat itself, as with dropout or "
             "sampling; save it in eval mode";
    }
    return fmt::format(
        "with every op in fp32, and only the inputs and results in {}, {}; the tolerance is {}",
        format.name, outcome(current_), percent(repair_.options_.tolerance));
  }

  void warn_of_margin() {
    const auto [in, out] = external_peaks();
    if (std::max(in, out) <= room_.most) return;
    repair_.plan.warnings.push_back(fmt::format(
        "{} is in {} and reaches {}, which leaves less than the margin",
        in > out ? "an input" : "the result", room_.format->name, number(std::max(in, out))));
  }

  const Program& program_;
  Repair& repair_;
  const Room& room_;
  Facts facts_;
  Units units_;
  Reasons chosen_;
  std::set<size_t> precautions_;  // the units that only a planted outlier needs
  Trial current_;
  bool heeds_findings_ = true;
};

Repair::Repair(const Program& program, at::ScalarType dtype, RepairOptions options, bool unfused)
    : options_(std::move(options)) {
  if (dtype != at::kHalf && dtype != at::kBFloat16)
    throw Error(fmt::format("repair: the dtype must be fp16 or bf16, not {}", dtype_name(dtype)));
  check_tolerance(options_.tolerance);
  constexpr double kMostMargin = 12;  // fp16 then keeps the values from 1/4 to 16
  if (!(options_.margin_bits >= 0 && options_.margin_bits <= kMostMargin)) {
    throw Error(fmt::format("option margin_bits must be from 0 to {}, not {}", kMostMargin,
                            options_.margin_bits));
  }
  if (program.inputs == 0) throw Error("repair: give at least one input to verify the model on");
  if (!options_.progress) options_.progress = print_to_terminal;
  const Room room(dtype, options_.margin_bits);
  plan.dtype = room.format->name;
  conversion.lowest = room.lowest;
  const NoAutocast as_written;
  Narrowing(program, *this, room).run(unfused);
}

double Repair::error_of(const Tensors& outputs, size_t input) const {
  const NoHookGuard no_hook;
  Tensors got = outputs;
  Tensors want = truth_.at(input);
  // Masks agree if both are as low as their formats need.
  for (size_t i = 0; returns_mask_ && i < std::min(got.size(), want.size()); ++i) {
    if (!want[i].is_floating_point() || got[i].sizes() != want[i].sizes()) continue;
    const at::Tensor masked = (want[i] < conversion.lowest) & (got[i] < conversion.lowest / 2);
    got[i] = got[i].masked_fill(masked, 0);
    want[i] = want[i].masked_fill(masked, 0);
  }
  return furthest(got, want);
}

void Repair::verify(const Runner& written, std::string_view what) {
  plan.verified = false;
  double error = 0;
  for (size_t i = 0; i < truth_.size(); ++i) {
    try {
      error = std::max(error, error_of(written(i), i));
    } catch (const std::exception& thrown) {
      if (interrupts(thrown)) throw;
      plan.reason = fmt::format("{} throws on input {}: {}", what, i + 1, cause_of(thrown));
      return;
    }
  }
  plan.error = error;
  plan.verified = error <= options_.tolerance;
  if (plan.verified) return;
  plan.reason = fmt::format("{} is {} from fp32; the tolerance is {}", what, percent(error),
                            percent(options_.tolerance));
}

void Repair::check() const {
  if (!plan.verified) throw Error(fmt::format("no repair for {}: {}", plan.dtype, plan.reason));
}

}  // namespace halfwatch::detail
