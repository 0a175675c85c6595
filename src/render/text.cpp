// Results as text. Every line passes through printable(), since any part may hold a user's name.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <halfwatch/capture.h>
#include <halfwatch/report.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <ostream>
#include <span>
#include <utility>

#include "core/data.h"
#include "render/wording.h"
#include "render/words.h"

namespace halfwatch {
namespace {

using detail::number;
using detail::range_of;
using detail::type_of;

constexpr size_t kListed = 8;
constexpr std::string_view kRed = "1;31";
constexpr std::string_view kGreen = "1;32";
constexpr std::string_view kYellow = "1;33";

class Lines {
 public:
  explicit Lines(bool colour = false) : colour_(colour) {}

  void add(std::string_view line, std::string_view style = {}) {
    const std::string safe = detail::printable(line.substr(0, line.find_last_not_of(' ') + 1));
    const bool first = text_.empty();
    text_ +=
        colour_ && !style.empty() ? fmt::format("\x1b[{}m{}\x1b[0m\n", style, safe) : safe + "\n";
    if (std::string* part = first ? &sections.headline : section)
      part->append(part->empty() ? "" : "\n").append(safe);
  }
  void field(std::string_view name, std::string_view value) {
    if (!value.empty()) add(fmt::format("  {:<7} {}", name, value));
  }
  /// The first few items, under one name.
  template <class Item, class Describe>
  void list(std::string_view name, std::span<const Item> items, const Describe& describe) {
    for (const Item& item : items.first(std::min(items.size(), kListed)))
      field(std::exchange(name, ""), describe(item));
    if (items.size() > kListed) field("", fmt::format("and {} more", items.size() - kListed));
  }
  [[nodiscard]] const std::string& text() const { return text_; }

  detail::Sections sections;
  std::string* section = &sections.facts;  // that further lines go into as well, if any

 private:
  bool colour_;
  std::string text_;
};

std::string joined(std::initializer_list<std::string> parts, std::string_view gap) {
  std::string text;
  for (const std::string& part : parts) {
    if (!part.empty()) text.append(text.empty() ? "" : gap).append(part);
  }
  return text;
}

std::string tensor_line(const TensorSummary& tensor) {
  return fmt::format("{:<16} {:<24} {}", type_of(tensor), range_of(tensor),
                     tensor.from.empty() ? "" : "from " + tensor.from);
}

std::string op_line(const OpRecord& op) {
  const std::string output =
      op.outputs.empty()
          ? ""
          : fmt::format("{:<16} {:<24}", type_of(op.outputs[0]), range_of(op.outputs[0]));
  return fmt::format("{:>5} {:<18} {} {}", op.index, op.op, output, op.scope);
}

std::string title(const Finding& finding) {
  const bool of_format = finding.kind == Kind::overflow || finding.kind == Kind::underflow ||
                         finding.kind == Kind::collapse || finding.kind == Kind::precision_loss;
  const std::string dtype = of_format && !finding.outputs.empty() ? finding.outputs[0].dtype : "";
  return joined({dtype, fmt::format("{} in {}", to_string(finding.kind), finding.op)}, " ");
}

std::string run_of(const std::string& label, std::optional<int> rank,
                   std::optional<int64_t> step = {}) {
  return joined(
      {label, step ? fmt::format("step {}", *step) : "", rank ? fmt::format("rank {}", *rank) : ""},
      ", ");
}

std::string one_line(const Finding& finding) {
  return joined({title(finding), finding.index > 0 ? fmt::format("(op {})", finding.index) : "",
                 finding.scope.empty() ? "" : "at " + finding.scope,
                 finding.step > 0 ? fmt::format("in step {}", finding.step) : "",
                 finding.rank ? fmt::format("on rank {}", *finding.rank) : "",
                 finding.count > 1 ? fmt::format("({} times)", finding.count) : ""},
                " ");
}

void add_finding(Lines& lines, const Finding& finding, std::string_view prefix, int64_t ops,
                 bool has_steps = false) {
  const std::string place = finding.index == 0 ? ""
                            : ops > 0          ? fmt::format(" (op {} of {})", finding.index, ops)
                                               : fmt::format(" (op {})", finding.index);
  lines.add(fmt::format("{}: {}{}", prefix, title(finding), place), kRed);
  lines.field("run",
              run_of(finding.label, finding.rank,
                     has_steps || finding.step > 0 ? std::optional(finding.step) : std::nullopt));
  lines.field("at", joined({finding.scope, finding.source}, "   "));
  if (finding.module != finding.scope) lines.field("module", finding.module);
  lines.list<std::string>("caller", finding.callers, std::identity());
  lines.list<TensorSummary>("input", finding.operands, tensor_line);
  lines.list<TensorSummary>("output", finding.outputs, tensor_line);
  lines.field("why", finding.reason);
  lines.field("effect", finding.consequence);
  lines.field("basis", finding.evidence);
  lines.section = nullptr;
  lines.field("fix", finding.remedy);
  lines.section = &lines.sections.facts;
  if (finding.count > 1) lines.field("seen", fmt::format("{} times", finding.count));
  lines.field("capture", finding.capture);
  lines.section = &lines.sections.rest;
  lines.list<OpRecord>("before", finding.before, op_line);
}

std::string site_line(const Site& site) {
  return fmt::format("{:>6.1f} bits  {:<18} {}", site.headroom, site.op, site.scope);
}

std::string trend_line(const Trend& trend) {
  return fmt::format(
      "{} is climbing, with {:.1f} bits left at step {}; it would overflow at about step {}",
      joined({trend.op, trend.scope}, " at "), trend.headroom, trend.step, trend.overflow_step);
}

void add_report(Lines& lines, const Report& report) {
  const Counts& count = report.counts();
  const std::string prefix = report.target().empty()
                                 ? "halfwatch"
                                 : fmt::format("halfwatch forecast for {}", report.target());
  if (const auto& finding = report.first()) {
    // In a sum of several runs, an op's index is no place in the total.
    const bool one_run = !report.ops().empty() &&
                         report.ops().back().index + count.dropped_ops >= count.observed &&
                         finding->rank == report.rank();
    add_finding(lines, *finding, prefix, one_run || count.observed == 0 ? count.ops : 0,
                !detail::ReportData::of(report).history.get().steps.empty());
    lines.list<Finding>("also", std::span(report.findings()).subspan(1), one_line);
  } else {
    const std::string verdict = (report.ok() ? "" : "not ok: ") + detail::verdict_of(report);
    lines.add(fmt::format("{}: {}", prefix, verdict), report.ok() ? kGreen : kYellow);
    lines.field("run", run_of(report.label(), report.rank()));
    if (count.observed == 0 && count.excluded == 0 && report.unobserved().empty()) {
      lines.field("why", "the work ran on another thread, in compiled code, or not at all");
    }
  }
  lines.list<Unobserved>("unseen", report.unobserved(), [](const Unobserved& unseen) {
    return fmt::format("{}{}: {}", unseen.op,
                       unseen.count > 1 ? fmt::format(" ({} times)", unseen.count) : "",
                       unseen.reason);
  });
  lines.section = &lines.sections.facts;
  lines.list<Trend>("trend", report.trends(), trend_line);
  lines.section = &lines.sections.rest;
  if (!report.target().empty()) lines.list<Site>("room", report.sites(), site_line);
  lines.list<Finding>("note", report.notes(), [](const Finding& note) {
    return joined({fmt::format("{}: {}", one_line(note),
                               note.consequence.empty() ? note.reason : note.consequence),
                   note.evidence.empty() ? "" : fmt::format("[{}]", note.evidence)},
                  " ");
  });
  lines.list<std::string>("warning", report.warnings(), std::identity());
  const auto some = [](int64_t n, const char* what) {
    return n > 0 ? fmt::format("{} {}", n, what) : "";
  };
  lines.field("skipped", joined({some(count.excluded, "ops, by include and exclude"),
                                 some(count.unsampled, "requests or steps, by sampling")},
                                ", "));
  lines.field("dropped",
              joined({some(count.dropped_findings, "findings"), some(count.dropped_notes, "notes"),
                      some(count.dropped_sites, "calls at further sites")},
                     ", "));
}

}  // namespace

std::string Report::to_text(bool colour) const {
  Lines lines(colour);
  add_report(lines, *this);
  return lines.text();
}

detail::Sections detail::sections_of(const Report& report) {
  Lines lines;
  add_report(lines, report);
  return lines.sections;
}

std::string Report::to_table() const {
  Lines lines;
  const auto row = [&](const auto&... cells) {
    lines.add(fmt::format("{:>6} {:<28} {:<20} {:>10} {:>10} {:>9} {:>8} {:>7} {:>7} {:>7}  {}",
                          cells...));
  };
  row("op", "name", "output", "min", "max", "min_abs", "zeros", "NaN", "+Inf", "-Inf", "scope");
  const auto cell = [](double value) { return std::isnan(value) ? "-" : number(value); };
  for (const OpRecord& op : ops()) {
    for (const TensorSummary& output : op.outputs) {
      const Stats s = output.stats.value_or(Stats());
      row(op.index, op.op, type_of(output), cell(s.min), cell(s.max), cell(s.min_abs), s.zeros,
          s.nan, s.pos_inf, s.neg_inf, op.scope);
    }
  }
  if (counts().dropped_ops > 0)
    lines.add(fmt::format("{} other ops are not kept", counts().dropped_ops));
  return lines.text();
}

std::ostream& operator<<(std::ostream& out, const Report& report) {
  return out << report.to_text();
}

std::ostream& operator<<(std::ostream& out, const Finding& finding) {
  Lines lines;
  add_finding(lines, finding, "halfwatch", 0);
  return out << lines.text();
}

std::ostream& operator<<(std::ostream& out, const Trend& trend) {
  return out << detail::printable(trend_line(trend));
}

std::ostream& operator<<(std::ostream& out, const Difference& difference) {
  Lines lines;
  const OpRecord& op = difference.a ? *difference.a : difference.b.value();
  lines.add(fmt::format("halfwatch: the runs part ways at {} (op {})", op.op, op.index));
  lines.field("at", op.scope);
  lines.field("why", difference.reason);
  lines.field("a", difference.a ? op_line(*difference.a) : "no such op");
  lines.field("b", difference.b ? op_line(*difference.b) : "no such op");
  return out << lines.text();
}

std::ostream& operator<<(std::ostream& out, const Regression& regression) {
  const auto bits = [](double headroom) {
    return std::isinf(headroom) ? "an overflow" : fmt::format("{:.1f} bits", headroom);
  };
  const std::string site =
      joined({regression.op, regression.scope.empty() ? "" : "at " + regression.scope}, " ");
  return out << detail::printable(
             regression.finding
                 ? joined({fmt::format("{}: a new {}", site, to_string(regression.finding->kind)),
                           regression.finding->source},
                          "   ")
                 : fmt::format("{}: {} headroom fell from {} to {}", site, regression.dtype,
                               bits(regression.baseline_headroom), bits(regression.headroom)));
}

std::ostream& operator<<(std::ostream& out, const Replay& replay) {
  Lines lines;
  lines.add(fmt::format("replay of {}: {}", replay.op,
                        replay.reproduced ? "it fails again" : "it does not fail here"));
  lines.list<TensorSummary>("narrow", replay.narrow, tensor_line);
  if (!replay.narrow_error.empty()) lines.field("narrow", "threw: " + replay.narrow_error);
  lines.list<TensorSummary>("wide", replay.wide, tensor_line);
  if (!replay.wide_error.empty()) lines.field("wide", "threw: " + replay.wide_error);
  return out << replay.report << lines.text();
}

}  // namespace halfwatch
