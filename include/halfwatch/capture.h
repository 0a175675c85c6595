#pragma once

#include <halfwatch/report.h>

#include <filesystem>
#include <iosfwd>
#include <string>
#include <vector>

namespace halfwatch {

/// A captured op, run again on the CPU.
struct Replay {
  Report report;   ///< The report at the time. Its first finding is the captured one.
  std::string op;  ///< The op that was run again.
  std::vector<TensorSummary> narrow;  ///< Its outputs in the captured dtypes.
  std::vector<TensorSummary> wide;    ///< Its outputs in fp64.
  std::string narrow_error;           ///< The message, if it threw in the captured dtypes.
  std::string wide_error;             ///< The message, if it threw in fp64.
  bool reproduced = false;            ///< Whether the narrow run failed as the captured one did.
};

/// Opens a file from Options::capture_dir. Throws Error if it holds no op that can be run again.
HALFWATCH_API Replay replay(const std::filesystem::path& capture);

/// Prints the captured finding and the outcome of both runs.
HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Replay& replay);

}  // namespace halfwatch
