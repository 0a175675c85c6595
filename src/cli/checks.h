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

/// The report of a run that was meant to be in `dtype`, spelt as in reports. It is not ok if most
/// ops were in another, and the program did not come back to it.
Report held_to(const Report& report, const std::string& dtype);

/// Of a file that does not say whether a cast is to fp32 or to the model's dtype. `narrow` is the
/// run with all such casts to the latter, and has a finding; in `paired` they go to fp32 and back.
Report under_either(const Report& narrow, const Report& paired, const std::string& dtype);

/// Whether any site is worse off than in the baseline, and the lines that say so.
std::pair<bool, std::string> against_baseline(const Report& baseline, const Report& report,
                                              double bits);

}  // namespace halfwatch::cli
