#pragma once

#include <halfwatch/options.h>
#include <halfwatch/repair.h>

#include <optional>
#include <string>
#include <vector>

#include "cli/model.h"

namespace halfwatch::cli {

enum Status : uint8_t { kOk = 0, kFinding = 1, kMisuse = 2, kUnobserved = 3 };

/// Everything that the command line can set.
struct Arguments {
  ModelArguments model;
  Options options;
  std::vector<std::string> files;
  std::string plan;
  std::string baseline;
  double baseline_bits = 1;
  std::string json;
  std::string html;
  std::optional<double> tolerance;
  std::string output;
  double margin_bits = RepairOptions().margin_bits;
  bool rescale = false;
  bool table = false;
  bool narrow_casts = false;
};

// Each returns the exit status, or throws for misuse.
int run_model(const Arguments& arguments);
int forecast_model(const Arguments& arguments);
int compare_model(const Arguments& arguments);
int plan_model(const Arguments& arguments);
int repair_model(const Arguments& arguments);
/// The command that pip installs does this itself.
int compile_package(const Arguments& arguments);
int show_report(const Arguments& arguments);
int diff_reports(const Arguments& arguments);
int merge_reports(const Arguments& arguments);
int replay_capture(const Arguments& arguments);
int execute_program(const Arguments& arguments);

}  // namespace halfwatch::cli
