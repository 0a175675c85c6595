#pragma once

// The checks around a run that `halfwatch` and `python -m halfwatch` share.

#include <halfwatch/report.h>

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace halfwatch::cli {

/// Refuses, before the work, an output that is a folder, lies in none, or would replace the other
/// output or a file that is read. An empty path is no output, and "-" is standard output.
void check_outputs(const std::filesystem::path& json, const std::filesystem::path& html,
                   const std::vector<std::filesystem::path>& read);

/// A launcher gives all ranks one command line, so under one report.json becomes report.rank0.json.
std::string for_this_rank(const std::string& output);

/// Like check_outputs, for a repaired model and its plan.
void check_repair_outputs(const std::filesystem::path& model, const std::filesystem::path& json,
                          const std::vector<std::filesystem::path>& read);

/// The report of a run that was meant to be in `dtype`, spelt as in reports: not ok if no op was,
/// and with a warning if most were not, or if one that was not may be behind a dtype_mismatch.
Report held_to(const Report& report, const std::string& dtype);

/// Whether any site is worse off than in the baseline, and the lines that say so.
std::pair<bool, std::string> against_baseline(const Report& baseline, const Report& report,
                                              double bits);

}  // namespace halfwatch::cli
