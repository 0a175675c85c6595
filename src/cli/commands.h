#pragma once

#include <halfwatch/options.h>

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
  std::string json;
  std::string html;
  std::optional<double> tolerance;
  bool table = false;
};

// Each returns the exit status, or throws for misuse.
Status run_model(const Arguments& arguments);
Status forecast_model(const Arguments& arguments);
Status compare_model(const Arguments& arguments);
Status plan_model(const Arguments& arguments);
Status show_report(const Arguments& arguments);
Status diff_reports(const Arguments& arguments);
Status merge_reports(const Arguments& arguments);
Status replay_capture(const Arguments& arguments);

}  // namespace halfwatch::cli
