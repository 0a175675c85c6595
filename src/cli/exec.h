#pragma once

#include <halfwatch/options.h>

#include <optional>
#include <string>
#include <vector>

namespace halfwatch::cli {

struct Execution {
  /// The program's own status if it failed, which is 128 and the number for a signal. Absent after
  /// exit 0, SIGINT or SIGTERM.
  std::optional<int> failure;
  /// Of all the processes that ran ops. Absent if none could be watched.
  std::optional<Report> report;
  std::string why_unwatched;
};

/// Runs a program to its end under a watch, and passes signals on to it. Throws Error if it cannot
/// be started.
Execution execute(const std::vector<std::string>& command, Options options);

}  // namespace halfwatch::cli
