#include <fmt/format.h>
#include <halfwatch/report.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

namespace halfwatch {
namespace {

/// A half-precision model keeps some values in fp32, such as positions and sums, which grow with
/// its input and have a hundred bits to do it in. Those count once this little is left.
constexpr double kWideHeadroom = 16;

bool is_wide(const Site& site) { return site.dtype == "fp32" || site.dtype == "fp64"; }

void check_comparable(const Report& baseline, const Report& report, double bits) {
  if (!(bits >= 0)) throw Error(fmt::format("bits must be at least 0, not {}", bits));
  if (baseline.target() != report.target())
    throw Error("cannot compare a forecast with a watch, or forecasts for different formats");
  if (baseline.counts().dropped_sites > 0 || report.counts().dropped_sites > 0) {
    throw Error(fmt::format("the {} has dropped sites; run it again with a larger max_sites",
                            baseline.counts().dropped_sites > 0 ? "baseline" : "report"));
  }
}

std::vector<Regression> new_findings(const Report& baseline, const Report& report) {
  std::set<std::tuple<Kind, std::string_view, std::string_view>> known;
  for (const Finding& old : baseline.findings()) known.emplace(old.kind, old.scope, old.op);
  std::vector<Regression> found;
  for (const Finding& finding : report.findings()) {
    if (known.emplace(finding.kind, finding.scope, finding.op).second)
      found.push_back({finding.scope, finding.op, finding, {}});
  }
  return found;
}

}  // namespace

std::vector<Regression> regressions(const Report& baseline, const Report& report, double bits) {
  check_comparable(baseline, report, bits);
  std::vector<Regression> found = new_findings(baseline, report);
  std::set<std::pair<std::string, std::string>> named;
  for (const Regression& one : found) named.emplace(one.scope, one.op);

  std::map<std::tuple<std::string_view, std::string_view, std::string_view>, double> before;
  for (const Site& site : baseline.sites())
    before[{site.scope, site.op, site.dtype}] = site.headroom;
  const bool all_wide = std::ranges::all_of(report.sites(), is_wide);
  bool any_shared = false;
  for (const Site& site : report.sites()) {
    const auto old = before.find({site.scope, site.op, site.dtype});
    if (old == before.end()) continue;
    any_shared = true;
    // A site that held only zeros and masks had no size to grow from.
    const bool lost = std::isfinite(old->second) && old->second - site.headroom > bits + 1e-9;
    const bool matters = all_wide || !is_wide(site) || site.headroom < kWideHeadroom;
    if (lost && matters && !named.contains({site.scope, site.op}))
      found.push_back({site.scope, site.op, std::nullopt, site.dtype, old->second, site.headroom});
  }
  if (!any_shared && found.empty()) {
    throw Error(
        "the baseline and the report share no site; make both with the same model, dtype and "
        "module names");
  }
  return found;
}

}  // namespace halfwatch
