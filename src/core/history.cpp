#include "core/history.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <ranges>
#include <unordered_set>

#include "core/data.h"
#include "core/trend.h"

namespace halfwatch {
namespace detail {
namespace {

constexpr size_t kMostSteps = 192;
constexpr size_t kLatestSteps = 64;  // are never thinned, so that a sudden climb shows
constexpr size_t kThinnedTo = 96;    // the others
constexpr double kNoValue = std::numeric_limits<double>::quiet_NaN();

/// The rows but those that have held Inf with no harm done, as the cube in a GELU may in every
/// step. Their headroom says nothing, and would hide that of their modules.
std::vector<const HistoryData::Row*> telling_rows(const ReportData& report) {
  const HistoryData& history = report.history.get();
  int64_t first_fault = std::numeric_limits<int64_t>::max();
  for (const Finding& finding : report.findings) {
    if (is_of_range(finding)) first_fault = std::min(first_fault, finding.step);
  }
  const auto sound = std::ranges::lower_bound(history.steps, first_fault) - history.steps.begin();
  std::vector<const HistoryData::Row*> rows;
  for (const HistoryData::Row& row : history.rows) {
    const bool blamed = std::ranges::any_of(report.findings, [&](const Finding& finding) {
      return finding.scope == row.scope && finding.op == row.op;
    });
    if (blamed || std::ranges::count(row.headroom | std::views::take(sound), -HUGE_VAL) == 0)
      rows.push_back(&row);
  }
  return rows;
}

}  // namespace

void HistoryTable::add(int64_t step, std::string_view scope, std::string_view op, double headroom) {
  if (!(headroom < HUGE_VAL)) return;
  key_.assign(op).append(1, '\0').append(scope);
  auto found = index_.find(key_);
  if (found == index_.end()) {
    if (data_.rows.size() == max_rows_) return;
    found = index_.emplace(key_, data_.rows.size()).first;
    data_.rows.push_back(
        {std::string(scope), std::string(op), std::vector<double>(data_.steps.size(), kNoValue)});
  }
  const size_t column = column_of(step);
  double& least = data_.rows[found->second].headroom[column];
  least = std::fmin(least, std::round(headroom * 1000) / 1000);  // short in a file
  if (data_.steps.size() > kMostSteps) thin();
}

void HistoryTable::add(const HistoryData& other) {
  for (size_t i = 0; i < other.steps.size(); ++i) {
    for (const HistoryData::Row& row : other.rows)
      add(other.steps[i], row.scope, row.op, row.headroom[i]);
  }
}

size_t HistoryTable::column_of(int64_t step) {
  const auto place = std::ranges::lower_bound(data_.steps, step);
  const auto column = place - data_.steps.begin();
  if (place == data_.steps.end() || *place != step) {
    data_.steps.insert(place, step);
    for (HistoryData::Row& row : data_.rows)
      row.headroom.insert(row.headroom.begin() + column, kNoValue);
  }
  return column;
}

/// Joins the older steps in stretches of one length, which doubles as the run goes on.
void HistoryTable::thin() {
  const std::vector<int64_t> steps = std::move(data_.steps);
  const size_t older = steps.size() - kLatestSteps;
  int bits = 1;
  while (((steps[older - 1] >> bits) - (steps[0] >> bits)) >= static_cast<int64_t>(kThinnedTo))
    ++bits;
  const auto ends_stretch = [&](size_t i) {
    return i + 1 >= older || (steps[i] >> bits) != (steps[i + 1] >> bits);
  };
  data_.steps = {};
  for (size_t i = 0; i < steps.size(); ++i) {
    if (ends_stretch(i)) data_.steps.push_back(steps[i]);
  }
  for (HistoryData::Row& row : data_.rows) {
    size_t kept = 0;
    double least = kNoValue;
    for (size_t i = 0; i < steps.size(); ++i) {
      least = std::fmin(least, row.headroom[i]);
      if (ends_stretch(i)) row.headroom[kept++] = std::exchange(least, kNoValue);
    }
    row.headroom.resize(kept);
  }
}

}  // namespace detail

std::vector<History> Report::history() const {
  const std::vector<int64_t>& steps = data_->history.get().steps;
  std::map<std::string_view, std::vector<double>> least;
  for (const auto* row : detail::telling_rows(*data_)) {
    std::vector<double>& module = least.try_emplace(row->scope, row->headroom).first->second;
    std::ranges::transform(module, row->headroom, module.begin(),
                           [](double a, double b) { return std::fmin(a, b); });
  }
  std::vector<History> modules;
  for (const auto& [scope, headroom] : least) {
    History& module = modules.emplace_back(History{std::string(scope), {}, {}});
    for (size_t i = 0; i < steps.size(); ++i) {
      if (std::isnan(headroom[i])) continue;
      module.steps.push_back(steps[i]);
      module.headroom.push_back(headroom[i]);
    }
  }
  std::erase_if(modules, [](const History& module) { return module.steps.empty(); });
  std::ranges::stable_sort(modules, {},
                           [](const History& module) { return std::ranges::min(module.headroom); });
  return modules;
}

std::vector<Trend> Report::trends() const {
  const std::vector<int64_t>& steps = data_->history.get().steps;
  std::vector<Trend> trends;
  for (const auto* row : detail::telling_rows(*data_)) {
    std::vector<detail::Reading> readings;
    for (size_t i = 0; i < steps.size() && row->headroom[i] != -HUGE_VAL; ++i) {
      if (std::isfinite(row->headroom[i])) readings.push_back({steps[i], row->headroom[i]});
    }
    if (const auto end = detail::foresee_overflow(readings))
      trends.push_back({row->scope, row->op, readings.back().step, readings.back().headroom, *end});
  }
  std::ranges::stable_sort(trends, {}, [](const Trend& trend) {
    return std::pair(trend.overflow_step, trend.headroom);
  });
  std::unordered_set<std::string> listed;
  std::vector<Trend> by_module;
  std::ranges::copy_if(trends, std::back_inserter(by_module),
                       [&](const Trend& trend) { return listed.insert(trend.scope).second; });
  return by_module;
}

}  // namespace halfwatch
