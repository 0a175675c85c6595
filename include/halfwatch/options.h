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

enum class OnFinding : uint8_t { record, raise };

/// See docs/options.md. A bad value is refused with an Error that names the option.
struct Options {
  /// The model that gives ops their module paths: the same as Watch::name_modules.
  Modules model{};

  /// `raise` throws FindingError from the op at which a fault is judged, or else from finish().
  OnFinding on_finding = OnFinding::record;
  /// Called once for each new finding. Its own tensor ops are not watched.
  std::function<void(const Finding&)> callback{};

  /// Rules read "op", "@scope" or "op@scope". `*` is a wildcard, and a scope covers all below it.
  std::vector<std::string> include{};
  std::vector<std::string> exclude{};
  /// Findings that match become notes.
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
  /// Less headroom than this gets a note; 0 turns that off.
  double near_miss_bits = 1;

  /// Bounds each of: the operands held for later, one replay, and the true values of suspects.
  int64_t replay_bytes = int64_t{256} << 20;
  int64_t max_ops = 65536;
  int64_t max_findings = 100;
  int64_t max_sites = 16384;

  /// If set, findings are saved to this folder, which never grows past `capture_bytes`.
  std::filesystem::path capture_dir{};
  int64_t capture_bytes = int64_t{256} << 20;

  std::string label{};
  /// Defaults to the RANK environment variable, else to the rank in the first collective.
  std::optional<int> rank{};

  /// Less headroom than this is a finding.
  double min_headroom_bits = 0;
  /// A run in which no op computes in this dtype is not ok.
  std::optional<at::ScalarType> require_dtype{};
};

namespace detail {
HALFWATCH_API bool matches_rule(const std::string& rule, const Finding& finding);
}

}  // namespace halfwatch
