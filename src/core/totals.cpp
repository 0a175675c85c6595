#include "core/totals.h"

#include <fmt/format.h>

#include <algorithm>

namespace halfwatch {
namespace detail {
namespace {

void add_findings(std::vector<Finding>& list, const std::vector<Finding>& more, int64_t capacity,
                  int64_t& dropped) {
  for (const Finding& finding : more) {
    const auto same = std::ranges::find_if(list, [&](const Finding& other) {
      return std::tie(other.kind, other.op, other.scope, other.rank, other.received) ==
             std::tie(finding.kind, finding.op, finding.scope, finding.rank, finding.received);
    });
    if (same != list.end()) {
      same->count += finding.count;
      // Of two requests that race, the one that was captured may finish second.
      if (same->capture.empty() && !finding.capture.empty()) {
        const int64_t count = same->count;
        (*same = finding).count = count;
      }
    } else if (std::ssize(list) < capacity) {
      list.push_back(finding);
    } else {
      dropped += finding.count;
    }
  }
}

}  // namespace

void Totals::add(const Report& report) {
  const ReportData& part = ReportData::of(report);
  const bool first = std::exchange(empty_, false);
  if (first) {
    data_.rank = part.rank;
    data_.target = part.target;
    data_.allow_unobserved = true;
  }
  if (data_.target != part.target) {
    throw Error("cannot merge a forecast with a watch, or forecasts for different formats");
  }
  if (data_.rank != part.rank) data_.rank.reset();
  add_findings(data_.findings, part.findings, max_findings_, data_.counts.dropped_findings);
  add_findings(data_.notes, part.notes, max_findings_, data_.counts.dropped_notes);
  for (const Site& site : report.sites())
    sites_.add(site.scope, site.op, site.dtype, site.calls, site.stats, site.headroom);
  history_.add(part.history.get());
  for (const Unobserved& unobserved : part.unobserved) add_unobserved(data_, unobserved);
  if (first) data_.idle_rules = part.idle_rules;
  std::erase_if(data_.idle_rules, [&](const std::string& warning) {
    return std::ranges::count(part.idle_rules, warning) == 0 &&
           (std::erase(data_.warnings, warning), true);
  });
  for (const std::string& warning : part.warnings) {
    if (first || std::ranges::count(part.idle_rules, warning) == 0) add_warning(data_, warning);
  }
  if (part.counts.observed == 0 && part.findings.empty()) {
    add_unobserved(
        data_, {part.rank ? fmt::format("rank {}", *part.rank) : "run", "no op was observed", 1});
  }
  if (!part.unobserved.empty() || part.counts.observed == 0)
    data_.allow_unobserved &= part.allow_unobserved;
  for (const auto count :
       {&Counts::ops, &Counts::observed, &Counts::excluded, &Counts::dropped_findings,
        &Counts::dropped_notes, &Counts::dropped_sites, &Counts::unsampled, &Counts::unexplained,
        &Counts::not_reproduced}) {
    data_.counts.*count += part.counts.*count;
  }
}

ReportData Totals::data() const {
  ReportData data = data_;
  data.counts.dropped_ops = data.counts.observed;
  set_sites(data, sites_);
  data.history = Lazy<HistoryData>(history_.data());
  std::ranges::stable_partition(data.findings, is_of_range);
  return data;
}

}  // namespace detail

Report merge(const std::vector<Report>& reports) {
  if (reports.empty()) throw Error("there are no reports to merge");
  constexpr int64_t kAll = std::numeric_limits<int64_t>::max();
  detail::Totals totals(kAll, kAll);
  for (const Report& report : reports) totals.add(report);
  detail::ReportData data = totals.data();

  auto& findings = data.findings;
  std::ranges::stable_sort(findings, {}, [](const Finding& finding) {
    return std::tuple(finding.received, !detail::is_of_range(finding), finding.step, finding.index);
  });
  if (!findings.empty() && !findings.front().received) {
    const auto received = std::ranges::find_if(findings, &Finding::received);
    data.notes.insert(data.notes.end(), received, findings.end());
    findings.erase(received, findings.end());
  }
  // The ops shown are those of the run with the first finding.
  const auto shown = std::ranges::find_if(reports, [&](const Report& report) {
    return findings.empty() || std::ranges::any_of(report.findings(), [&](const Finding& finding) {
             return std::tie(finding.index, finding.rank, finding.label) ==
                    std::tie(findings[0].index, findings[0].rank, findings[0].label);
           });
  });
  data.ops = detail::ReportData::of(*shown).ops;
  data.counts.dropped_ops -= std::ssize(shown->ops());
  return detail::seal(std::move(data));
}

}  // namespace halfwatch
