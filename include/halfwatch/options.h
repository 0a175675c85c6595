#pragma once

#include <halfwatch/modules.h>
#include <halfwatch/report.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace halfwatch {

/// What a watch does about a finding.
enum class OnFinding : uint8_t {
  record,  ///< Put it into the report, and go on.
  raise,   ///< Throw FindingError.
};

/// The settings of a watch. A bad value is refused with an Error that names the option.
struct Options {
  /// The model that gives ops their module paths: the same as Watch::name_modules.
  Modules model{};

  /// `raise` throws FindingError from the op at which a fault is judged, or else from finish().
  OnFinding on_finding = OnFinding::record;
  /// Called once for each new finding. Its own tensor ops are not watched.
  std::function<void(const Finding&)> callback{};

  /// If not empty, only ops that match one of these rules are watched. A rule reads `op`, `@scope`
  /// or `op@scope`; `*` is a wildcard, and a scope covers all below it.
  std::vector<std::string> include{};
  /// Ops that match one of these rules are not watched.
  std::vector<std::string> exclude{};
  /// Findings that match one of these rules become notes, and unsettled suspects are accepted.
  std::vector<std::string> allow{};

  /// Every note is a finding, unless it is allowed.
  bool strict = false;
  /// A run may be ok although part of it could not be read.
  bool allow_unobserved = false;
  /// Watches the ops that custom ops call, too.
  bool nested = false;
  /// Waits for each GPU op's statistics before the next op starts.
  bool synchronous = false;
  /// Fills memory from `empty` with NaN, so that reading it fails every time.
  bool poison_empty = false;
  /// An op with less headroom than this gets a note; 0 turns that off.
  double near_miss_bits = 1;

  /// Bounds what a watch keeps between ops, and one replay. A watch adds at most twice this.
  int64_t replay_bytes = int64_t{256} << 20;
  /// How many of the latest ops the report keeps.
  int64_t max_ops = 65536;
  /// How many findings the report keeps, and how many notes. The earliest stay.
  int64_t max_findings = 100;
  /// How many sites are totalled.
  int64_t max_sites = 16384;

  /// If set, each finding is saved to this folder with its operands, for replay().
  std::filesystem::path capture_dir{};
  /// The most that `capture_dir` may hold.
  int64_t capture_bytes = int64_t{256} << 20;

  /// A name for the run, which the report and its findings carry.
  std::string label{};
  /// This process's rank. The default is that from torchrun, mpirun or srun, else the rank in the
  /// first collective.
  std::optional<int> rank{};

  /// An op with less headroom than this is a finding.
  double min_headroom_bits = 0;
  /// A run in which no op computes in this dtype is not ok.
  std::optional<at::ScalarType> require_dtype{};
};

namespace detail {
HALFWATCH_API bool matches_rule(const std::string& rule, const Finding& finding);
}

}  // namespace halfwatch
