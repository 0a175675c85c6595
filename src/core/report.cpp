#include <fmt/format.h>
#include <halfwatch/report.h>

#include <algorithm>
#include <array>
#include <ostream>
#include <sstream>

#include "core/data.h"
#include "core/files.h"
#include "core/name.h"

namespace halfwatch {
namespace {

constexpr auto kKindNames = std::to_array<std::string_view>(
    {"overflow", "underflow", "collapse", "nan", "bad_input", "uninitialized", "scalar_overflow",
     "dtype_mismatch", "unsupported_dtype", "precision_loss", "near_miss"});

constexpr size_t kLongestList = 64;

std::string in_words(const Finding& finding) {
  std::ostringstream text;
  text << finding;
  return text.str();
}

}  // namespace

std::string_view to_string(Kind kind) { return kKindNames.at(static_cast<size_t>(kind)); }

std::ostream& operator<<(std::ostream& out, Kind kind) { return out << to_string(kind); }

Report::Report() : data_(std::make_shared<const detail::ReportData>()) {}
Report::Report(std::shared_ptr<const detail::ReportData> data) : data_(std::move(data)) {}

bool Report::ok() const {
  const Counts& counts = data_->counts;
  return data_->findings.empty() && counts.observed > 0 &&
         counts.unexplained + counts.not_reproduced == 0 &&
         (data_->unobserved.empty() || data_->allow_unobserved);
}

const std::optional<Finding>& Report::first() const { return data_->first; }
const std::vector<Finding>& Report::findings() const { return data_->findings; }
const std::vector<Finding>& Report::notes() const { return data_->notes; }
const std::vector<OpRecord>& Report::ops() const { return data_->ops.get(); }
const std::vector<Site>& Report::sites() const { return data_->sites.get(); }
const std::vector<Unobserved>& Report::unobserved() const { return data_->unobserved; }
const std::vector<std::string>& Report::warnings() const { return data_->warnings; }
const Counts& Report::counts() const { return data_->counts; }
const std::string& Report::label() const { return data_->label; }
std::optional<int> Report::rank() const { return data_->rank; }
const std::string& Report::target() const { return data_->target; }

std::vector<Site> Report::modules() const {
  detail::SiteTable modules(std::numeric_limits<int64_t>::max());
  for (const Site& site : sites()) {
    for (std::string_view path = site.scope;; path = detail::parent_of(path)) {
      modules.add(path, "", "", site.calls, site.stats, site.headroom);
      if (path.empty()) break;
    }
  }
  return modules.sorted();
}

Report Report::load(const std::filesystem::path& path) {
  return detail::load_json(path, from_json);
}

void Report::save(const std::filesystem::path& path) const {
  detail::write_file(path, path.extension() == ".html" ? to_html() : to_json());
}

FindingError::FindingError(const Finding& finding)
    : Error(in_words(finding)), finding_(std::make_shared<const Finding>(finding)) {}

namespace detail {

Report seal(ReportData data) {
  data.first = data.findings.empty() ? std::nullopt : std::optional(data.findings.front());
  return Report(std::make_shared<const ReportData>(std::move(data)));
}

void add_unobserved(ReportData& data, Unobserved unobserved) {
  auto& list = data.unobserved;
  const auto find = [&] {
    return std::ranges::find_if(list, [&](const Unobserved& other) {
      return other.op == unobserved.op && other.reason == unobserved.reason;
    });
  };
  if (list.size() >= kLongestList && find() == list.end())
    unobserved = {"other ops", "too many to list", unobserved.count};
  if (const auto same = find(); same != list.end()) {
    same->count += unobserved.count;
  } else {
    list.push_back(std::move(unobserved));
  }
}

void add_warning(ReportData& data, std::string warning) {
  auto& list = data.warnings;
  if (list.size() >= kLongestList && std::ranges::find(list, warning) == list.end())
    warning = "more warnings were dropped";
  if (std::ranges::find(list, warning) == list.end()) list.push_back(std::move(warning));
}

void set_sites(ReportData& data, const SiteTable& sites) {
  data.sites = Lazy<std::vector<Site>>(sites.sorted());
  data.counts.dropped_sites += sites.dropped();
}

Kind kind_named(std::string_view name) {
  const auto* found = std::ranges::find(kKindNames, name);
  if (found == kKindNames.end()) throw Error(fmt::format("'{}' is not a kind of finding", name));
  return static_cast<Kind>(found - kKindNames.begin());
}

}  // namespace detail
}  // namespace halfwatch
