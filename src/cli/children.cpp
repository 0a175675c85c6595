#include "cli/children.h"

#include <algorithm>
#include <csignal>

#include "core/data.h"
#include "core/files.h"
#include "exec/protocol.h"

namespace halfwatch::cli {
namespace {

namespace fs = std::filesystem;
namespace exec = detail::exec;

bool lacks_dtype(const Unobserved& unobserved) { return unobserved.op == "require_dtype"; }

/// A process that only loads, launches or waits may have run no floating-point op.
bool is_idle(const Report& report) {
  return report.counts().observed == 0 && !report.first() &&
         std::ranges::all_of(report.unobserved(), lacks_dtype);
}

}  // namespace

std::vector<fs::path> files_in(const fs::path& folder, std::string_view suffix) {
  std::vector<fs::path> found;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (file.extension() == suffix) found.push_back(file);
  }
  std::ranges::sort(found);
  return found;
}

std::vector<fs::path> owing(const fs::path& folder) {
  std::vector<fs::path> marks = files_in(folder, exec::kRunning);
  std::erase_if(marks,
                [](fs::path mark) { return fs::exists(mark.replace_extension(exec::kReport)); });
  return marks;
}

bool is_alive(const fs::path& mark) { return kill(std::stoi(mark.filename()), 0) == 0; }

std::string text_of(const fs::path& mark) { return detail::read_file(mark, detail::kLargestJson); }

Report with_children(const Report& own, const fs::path& folder) {
  const std::vector<fs::path> late = owing(folder);
  std::vector<Report> reports{own};
  for (const fs::path& file : files_in(folder, exec::kReport))
    reports.push_back(Report::load(file));
  std::erase_if(reports, is_idle);
  if (reports.empty()) reports.push_back(own);
  const Report sum = reports.size() == 1 ? reports[0] : merge(reports);
  detail::ReportData data = detail::ReportData::of(sum);
  const auto computed_in_dtype = [](const Report& one) {
    return std::ranges::none_of(one.unobserved(), lacks_dtype);
  };
  if (std::ranges::any_of(reports, computed_in_dtype)) std::erase_if(data.unobserved, lacks_dtype);
  // A merge allows gaps if its parts have none, which must not excuse those that are added here.
  data.allow_unobserved &= std::ranges::any_of(
      reports, [](const Report& one) { return detail::ReportData::of(one).allow_unobserved; });
  for (const fs::path& mark : late) {
    data.unobserved.push_back({text_of(mark),
                               is_alive(mark) ? "the process is still running"
                                              : "the process crashed, was killed or called exec "
                                                "before it could report",
                               1});
  }
  for (const fs::path& mark : files_in(folder, exec::kRefused))
    data.unobserved.push_back({"process", text_of(mark), 1});
  for (const fs::path& mark : files_in(folder, exec::kWarning)) {
    if (std::ranges::count(data.warnings, text_of(mark)) == 0)
      data.warnings.push_back(text_of(mark));
  }
  data.label = detail::ReportData::of(own).label;
  return Report(std::make_shared<const detail::ReportData>(std::move(data)));
}

}  // namespace halfwatch::cli
