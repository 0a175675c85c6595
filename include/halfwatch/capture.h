#pragma once

#include <halfwatch/report.h>

#include <filesystem>
#include <iosfwd>
#include <string>
#include <vector>

namespace halfwatch {

/// A captured op, run again on the CPU.
struct Replay {
  Report report;  ///< as it stood when the capture was made; its first finding is the captured one
  std::string op;
  std::vector<TensorSummary> narrow;  ///< the outputs in the captured dtypes
  std::vector<TensorSummary> wide;    ///< the outputs in fp64
  std::string narrow_error;           ///< set if the op threw
  std::string wide_error;
  bool reproduced = false;  ///< the narrow run failed as the captured one did
};

/// Opens a file from Options::capture_dir. Throws Error if it holds no op that can be run again.
HALFWATCH_API Replay replay(const std::filesystem::path& capture);

HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Replay& replay);

}  // namespace halfwatch
