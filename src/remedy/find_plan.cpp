// find_plan(): grow a plan from the findings, widen it until the output is right, then prune it.

#include <fmt/format.h>
#include <halfwatch/remedy.h>

#include <algorithm>
#include <set>

#include "core/summary.h"
#include "remedy/advice.h"
#include "remedy/distance.h"
#include "remedy/excuses.h"
#include "remedy/search.h"
#include "render/wording.h"
#include "render/words.h"
#include "shadow/replay.h"
#include "sources/analyse.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

using Entry = Plan::Entry;
using Entries = std::vector<Entry>;

/// Entries that a run shows to be needed are tried one by one only if that stays within this.
constexpr int kPassBudget = 30;
constexpr int kHops = 3;

bool add(Entries& entries, const Entry& entry) {
  const bool added = std::ranges::find(entries, entry) == entries.end();
  if (added) entries.push_back(entry);
  return added;
}

bool contains(const Entries& entries, const Entry& entry) {
  return std::ranges::find(entries, entry) != entries.end();
}

/// One run's ops that a plan could widen, and the data flow between them.
class Flow final : public Analysis {
 public:
  struct Node {
    const Op* op;
    NamePtr scope;
    c10::SmallVector<int64_t, 3> producers;
    bool out_of_range;  // it reads or writes an Inf
    CallStackPtr stack{};

    [[nodiscard]] Entry entry() const {
      return {text_of(scope), op->name,
              scope && scope->after ? std::optional(scope->after->text) : std::nullopt};
    }
  };

  void after(Step& step) override {
    Node node{step.op, step.scope, {}, false};
    bool narrow = std::ranges::count(step.scalars(), -limits(at::kHalf).max) > 0;
    for (const Value& input : step.float_inputs()) {
      node.producers.push_back(input.storage->writer_index);
      node.out_of_range |= input.storage->stats && infinite(*input.storage->stats) > 0;
      narrow |= c10::elementSize(input.dtype) < 4;
    }
    const bool plannable = step.op->repeatable(step.args) && !step.opaque && !step.reads_out;
    leaks |= narrow && node.out_of_range && !plannable;
    for (const Value& output : step.float_outputs()) {
      node.out_of_range |= output.ticket.stats && infinite(*output.ticket.stats) > 0;
      narrow |= c10::elementSize(output.dtype) < 4;
    }
    if (!narrow || !plannable || step.outputs.empty()) return;
    node.stack = step.call_stack();
    if (step.index == 0) {  // a watch does not look up its module
      node.scope = std::make_shared<Name>(Name{.text = "*"});
      unnumbered.push_back(std::move(node));
    } else {
      nodes.emplace(step.index, std::move(node));
    }
  }

  std::map<int64_t, Node> nodes;
  std::vector<Node> unnumbered;  // such as comparisons
  bool leaks = false;            // an op that no plan can widen has read an Inf
};

struct Trial {
  Report report;
  Tensors output;
  std::shared_ptr<Flow> flow = std::make_shared<Flow>();
  std::exception_ptr thrown;
  double error = std::numeric_limits<double>::infinity();
};

class Search {
 public:
  Search(const Computation& fn, PlanOptions options) : fn_(fn), options_(std::move(options)) {
    check_tolerance(options_.tolerance);
    if (!options_.progress) options_.progress = print_to_terminal;
    Options& watch = options_.watch;
    watch.on_finding = OnFinding::record;
    watch.callback = nullptr;
    watch.capture_dir.clear();
    watch.strict = false;
    watch.max_findings = std::max<int64_t>(watch.max_findings, 10000);
  }

  Plan run() {
    Trial wide = attempt({{"*", "*"}}, "everything in fp32");
    if (wide.thrown) std::rethrow_exception(wide.thrown);
    excuses_ = Excuses(wide.report, wide.flow->leaks, wide.output);
    if (!excuses_.cover(wide.report)) return hopeless(why_hopeless(wide.report));
    if (wide.output.empty())
      throw Error("find_plan: the function returns no tensor, so there is nothing to verify");
    reference_ = std::move(wide.output);

    current_ = attempt(entries_, "as it is");
    while (!good(current_) && grow_from_findings()) current_ = attempt(entries_, "growing");
    for (int hop = 0; hop < kHops && !good(current_) && grow_downstream(); ++hop)
      current_ = attempt(entries_, "widening");
    if (!good(current_)) {
      for (const auto& [index, node] : wide.flow->nodes) add(entries_, node.entry());
      for (const Flow::Node& node : wide.flow->unnumbered) add(entries_, node.entry());
      current_ = attempt(entries_, "every site");
    }
    if (!good(current_)) {
      return hopeless(
          "two runs with every op in fp32 disagree: the function does not repeat itself, as with "
          "dropout or sampling");
    }
    prune();
    Plan plan{.entries = entries_,
              .verified = true,
              .error = current_.error,
              .passes = passes_,
              .advice = advice()};
    if (!current_.report.ok()) {
      plan.warnings.push_back(
          "a watch is not ok with this plan, nor with every op in fp32, although the result is "
          "right: " +
          verdict_of(current_.report));
    }
    return plan;
  }

 private:
  Trial attempt(const Entries& entries, std::string_view purpose) {
    Trial trial;
    Apply guard(Plan{.entries = entries}, options_.watch.model);
    const Computation caught = [&] {
      try {
        return fn_();
      } catch (const std::exception& error) {
        if (interrupts(error)) throw;
        trial.thrown = std::current_exception();
        return Tensors();
      }
    };
    auto [output, report] =
        analyse(caught, options_.watch, [&](Session& /*session*/) { return trial.flow; });
    guard.unmatched();
    trial.report = std::move(report);
    const NoHookGuard no_hook;
    for (const at::Tensor& tensor : output)
      trial.output.push_back(tensor.clone());  // fn may reuse it
    const bool comparable =
        !trial.thrown && !reference_.empty() && output.size() == reference_.size();
    if (comparable) trial.error = furthest(output, reference_);
    ++passes_;
    const std::string distance_text =
        comparable ? fmt::format(", {}% from the wide run", number(100 * trial.error)) : "";
    const std::string line =
        fmt::format("halfwatch: pass {}, {}: {} entries, {} findings{}", passes_, purpose,
                    entries.size(), trial.report.findings().size(), distance_text);
    unwatched([&] { options_.progress(line); });
    return trial;
  }

  [[nodiscard]] bool good(const Trial& trial) const {
    return excuses_.cover(trial.report) && trial.error <= options_.tolerance;
  }

  [[nodiscard]] Plan hopeless(std::string reason) const {
    return {.reason = std::move(reason), .passes = passes_};
  }

  [[nodiscard]] std::string why_hopeless(const Report& wide) const {
    const auto first = std::ranges::find_if_not(
        wide.findings(), [&](const Finding& finding) { return excuses_.cover(finding); });
    if (first == wide.findings().end())
      return wide.first() ? "part of the work was not observed" : verdict_of(wide);
    const std::string place = fmt::format("{} in {}{}{}", to_string(first->kind), first->op,
                                          first->scope.empty() ? "" : " at ", first->scope);
    if (first->kind == Kind::overflow || first->kind == Kind::underflow) {
      return fmt::format(
          "a value does not fit even with every op in fp32, as when the final result is out of "
          "range ({}: {}; {})",
          place, first->reason, first->consequence);
    }
    return fmt::format("the fault is there in fp32 too ({}: {})", place, first->reason);
  }

  bool grow_from_findings() {
    bool grown = false;
    const auto planned = whys_;
    for (const Finding& finding : current_.report.findings()) {
      // A planned op, such as a widened clamp, passes on the fault that it was planned for.
      const auto earlier = planned.find({finding.scope, finding.op});
      const std::string why = earlier == planned.end() ? cause_in(finding) : earlier->second;
      const auto take = [&](int64_t index) {
        const auto node = current_.flow->nodes.find(index);
        if (node == current_.flow->nodes.end()) return;
        grown |= add(entries_, node->second.entry());
        whys_.try_emplace({text_of(node->second.scope), node->second.op->name}, why);
        if (finding.kind == Kind::overflow) add(reported_, node->second.entry());
      };
      if (finding.outputs.empty()) {  // it threw
        grown |= add(entries_, {finding.scope, finding.op});
        whys_.try_emplace({finding.scope, finding.op}, why);
      }
      take(finding.index);
      for (const OpRecord& op : finding.trail) {
        take(op.index);
        const bool absorbs =
            op.outputs.empty() || infinite(op.outputs[0].stats.value_or(Stats())) == 0;
        if (finding.kind == Kind::overflow && absorbs) break;
      }
    }
    return grown;
  }

  /// Adds the ops that read what the plan's ops write.
  bool grow_downstream() {
    const auto& nodes = current_.flow->nodes;
    const Entries before = entries_;
    for (const auto& [index, node] : nodes) {
      for (const int64_t producer : node.producers) {
        const auto from = nodes.find(producer);
        if (from != nodes.end() && contains(before, from->second.entry()))
          add(entries_, node.entry());
      }
    }
    return entries_.size() > before.size();
  }

  /// Keeps the plan without `group` if that is good; else tries each half. Returns whether any
  /// went.
  bool drop(std::span<const Entry> group, bool known_to_fail = false) {
    if (group.empty()) return false;
    if (!known_to_fail) {
      Entries rest = entries_;
      std::erase_if(
          rest, [&](const Entry& entry) { return std::ranges::find(group, entry) != group.end(); });
      Trial trial = attempt(rest, "pruning");
      if (good(trial)) {
        entries_ = std::move(rest);
        current_ = std::move(trial);
        return true;
      }
    }
    if (group.size() == 1) return false;
    const size_t before = entries_.size();
    const size_t half = group.size() / 2;
    drop(group.first(half));
    drop(group.subspan(half), /*known_to_fail=*/before - entries_.size() == half);
    return entries_.size() < before;
  }

  /// An op on a reported overflow's trail that still meets the Inf is needed: without it, that Inf
  /// takes the same way again.
  [[nodiscard]] Entries needed() const {
    Entries entries;
    for (const auto& [index, node] : current_.flow->nodes) {
      if (node.out_of_range && contains(reported_, node.entry()) &&
          contains(entries_, node.entry()))
        add(entries, node.entry());
    }
    return entries;
  }

  void prune() {
    for (bool dropped = true; dropped;) {
      const Entries proven = needed();
      Entries doubtful = entries_;
      std::erase_if(doubtful, [&](const Entry& entry) { return contains(proven, entry); });
      // The plan that is left after the last drop has had all its entries tried.
      dropped = drop(doubtful);
      if (dropped || passes_ + std::ssize(proven) > kPassBudget) continue;
      for (const Entry& entry : proven) dropped |= drop({&entry, 1});
    }
  }

  [[nodiscard]] std::vector<Plan::Advice> advice() const {
    std::vector<Kept> kept;
    std::set<std::string> modules;
    Entries told;
    const auto keep = [&](const Entry& entry, const CallStackPtr& stack) {
      if (!contains(entries_, entry) || !add(told, entry)) return;
      const auto lines =
          stack ? lines_of(*stack, /*read_debug_info=*/true) : std::vector<std::string>();
      const auto why = whys_.find({entry.scope, entry.op});
      kept.push_back({entry.scope, entry.op, lines.empty() ? "" : lines[0],
                      why == whys_.end() ? "" : why->second});
    };
    for (const auto& [index, node] : current_.flow->nodes) {
      modules.insert(text_of(node.scope));
      keep(node.entry(), node.stack);
    }
    for (const Flow::Node& node : current_.flow->unnumbered) keep(node.entry(), node.stack);
    for (const Entry& entry : entries_) keep(entry, nullptr);
    return advise(kept, modules);
  }

  const Computation& fn_;
  PlanOptions options_;
  Tensors reference_;
  Excuses excuses_;
  Entries entries_;
  Entries reported_;
  std::map<std::pair<std::string, std::string>, std::string> whys_;  // by scope and op
  Trial current_;
  int passes_ = 0;
};

}  // namespace

Plan find_plan(const Computation& fn, const PlanOptions& options) {
  return Search(fn, options).run();
}

}  // namespace halfwatch::detail
