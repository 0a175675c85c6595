#include "cli/checks.h"

#include <fmt/format.h>
#include <halfwatch/error.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "core/data.h"
#include "core/launch.h"

namespace halfwatch::cli {
namespace {

namespace fs = std::filesystem;

bool is_file(const fs::path& output) { return !output.empty() && output != "-"; }

bool same_file(const fs::path& a, const fs::path& b) {
  std::error_code error;
  if (fs::exists(a, error)) return fs::is_regular_file(a, error) && fs::equivalent(a, b, error);
  const fs::path place = fs::weakly_canonical(fs::absolute(a), error);
  return !error && place == fs::weakly_canonical(fs::absolute(b), error);
}

void check_output(std::string_view option, const fs::path& path,
                  const std::vector<fs::path>& read) {
  if (!is_file(path)) return;
  std::error_code error;
  if (const fs::path folder = path.parent_path();
      !folder.empty() && !fs::is_directory(folder, error))
    throw Error(fmt::format("{}: there is no folder {}", option, folder.string()));
  if (fs::is_directory(path, error))
    throw Error(fmt::format("{}: {} is a folder; name a file", option, path.string()));
  if (!fs::exists(path, error)) return;
  for (const fs::path& file : read) {
    if (same_file(path, file))
      throw Error(fmt::format("{} would overwrite {}; choose another name", option, file.string()));
  }
}

/// How many ops wrote each dtype. A dtype that only further outputs have is there with 0.
std::map<std::string, int64_t> ops_by_dtype(const Report& report) {
  std::map<std::string, int64_t> counts;
  if (report.counts().dropped_sites == 0) {
    for (const Site& site : report.sites()) counts[site.dtype] += site.calls;
    return counts;
  }
  for (const OpRecord& op : report.ops()) {
    int64_t calls = 1;
    for (const TensorSummary& output : op.outputs) counts[output.dtype] += std::exchange(calls, 0);
  }
  return counts;
}

Report in_doubt(const Report& report, const std::string& why) {
  detail::ReportData data = detail::ReportData::of(report);
  data.unobserved.push_back({"--dtype", why, 1});
  data.allow_unobserved = false;
  return Report(std::make_shared<const detail::ReportData>(std::move(data)));
}

}  // namespace

void check_outputs(const fs::path& json, const fs::path& html, const std::vector<fs::path>& read) {
  check_output("--json", json, read);
  check_output("--html", html, read);
  if ((json == "-" && html == "-") || (is_file(json) && is_file(html) && same_file(json, html)))
    throw Error(
        fmt::format("--json and --html both name {}; give each its own file", json.string()));
}

std::string for_this_rank(const std::string& output) {
  fs::path path = output;
  std::error_code absent;
  const auto launch = detail::launch();
  if (!is_file(path) || !launch || launch->ranks < 2 || fs::is_directory(path, absent) ||
      fs::is_other(path, absent) || output.starts_with("/dev/"))
    return output;
  return path.replace_extension(fmt::format("rank{}{}", launch->rank, path.extension().string()));
}

void check_repair_outputs(const fs::path& model, const fs::path& json,
                          const std::vector<fs::path>& read) {
  if (!is_file(model)) throw Error("-o: name a file for the repaired model");
  check_output("-o", model, read);
  check_output("--json", json, read);
  if (is_file(json) && same_file(json, model))
    throw Error(fmt::format("-o and --json both name {}; give each its own file", json.string()));
}

Report held_to(const Report& report, const std::string& dtype) {
  std::map<std::string, int64_t> counts = ops_by_dtype(report);
  int64_t all = 0;
  for (const auto& [other, count] : counts) all += count;
  const auto asked = counts.extract(dtype);
  const bool most = asked && 2 * asked.mapped() >= all;
  const bool comes_back =
      asked && !report.ops().empty() &&
      std::ranges::count(report.ops().back().outputs, dtype, &TensorSummary::dtype) > 0;
  if (counts.empty() || most || comes_back) return report;

  const auto& [other, count] =
      *std::ranges::max_element(counts, {}, [](const auto& item) { return item.second; });
  return in_doubt(
      report,
      fmt::format("{} in {}: {} of {} ran in {}, as when the model's code names "
                  "that dtype; trace or export it in {}",
                  asked ? "most ops did not run" : "no op ran", dtype, count, all, other, dtype));
}

Report under_either(const Report& narrow, const Report& paired, const std::string& dtype) {
  if (const auto& other = paired.first())
    return other->kind == Kind::dtype_mismatch ? narrow : paired;
  const Finding& finding = narrow.findings().at(0);
  return in_doubt(
      paired,
      fmt::format("the file does not say which casts are to fp32 and which to the model's dtype, "
                  "and with the second there is {} in {}{}{}; trace or export it in {}",
                  to_string(finding.kind), finding.op, finding.source.empty() ? "" : " at ",
                  finding.source, dtype));
}

std::pair<bool, std::string> against_baseline(const Report& baseline, const Report& report,
                                              double bits) {
  if (report.sites().empty() && !report.first()) return {};  // it says why it is not ok
  const std::vector<Regression> found = regressions(baseline, report, bits);
  if (found.empty()) return {false, "halfwatch: no site is worse off than in the baseline\n"};
  std::ostringstream text;
  text << fmt::format("halfwatch: {} {} worse off than in the baseline\n", found.size(),
                      found.size() == 1 ? "site is" : "sites are");
  for (const Regression& regression : found) text << "  " << regression << '\n';
  return {true, text.str()};
}

}  // namespace halfwatch::cli
