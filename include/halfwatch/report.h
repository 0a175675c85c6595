#pragma once

#include <halfwatch/error.h>
#include <halfwatch/stats.h>

#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace halfwatch {

/// Explained in docs/findings.md.
enum class Kind : uint8_t {
  overflow,
  underflow,
  collapse,
  nan,
  bad_input,
  uninitialized,
  scalar_overflow,
  dtype_mismatch,
  unsupported_dtype,
  precision_loss,
  near_miss,
};

HALFWATCH_API std::string_view to_string(Kind kind);
HALFWATCH_API std::ostream& operator<<(std::ostream& out, Kind kind);

/// A tensor that an op read or wrote.
struct TensorSummary {
  std::string dtype;  ///< "fp16", "bf16", "fp32", "fp8_e4m3fn", ...
  std::vector<int64_t> shape;
  std::optional<Stats> stats;  ///< none if it was never scanned
  std::string name;            ///< an operand's argument name
  std::string from;            ///< where an operand came from
};

struct OpRecord {
  int64_t index = 0;  ///< from 1, among the ops that read or wrote floating-point data
  std::string op;
  std::string scope;
  std::vector<TensorSummary> outputs;
};

struct Finding {
  Kind kind = Kind::overflow;
  std::string op;     ///< "aten::pow", with no overload
  std::string scope;  ///< "encoder.block.7.layer.0"
  int64_t index = 0;
  /// "file:line" of the user's code that called the op, or empty. For C++ with no debug
  /// information, "function (binary+offset), under file:line", which is that of the Scope or watch.
  std::string source;
  std::vector<TensorSummary> operands;
  std::vector<TensorSummary> outputs;
  std::string reason;
  std::string consequence;
  std::string remedy;
  std::vector<OpRecord> before;  ///< the last ops before this one
  std::vector<OpRecord> trail;   ///< the ops that carried the fault to where it was judged
  int64_t count = 1;             ///< how often this kind arose at this op and scope
  bool received = false;         ///< the value came from another process
  std::optional<int> rank;
  std::string label;    ///< of the watch that found it
  std::string capture;  ///< the file that it was saved to, or empty
  /// What the verdict rests on: "replay", "bound", "mask", "statistics" or "exception". Empty in a
  /// stored report that does not say.
  std::string evidence;
  std::vector<std::string> callers;  ///< a few of the user's frames above `source`, innermost first
  std::string module;                ///< its path, also where a Scope gave `scope` another name
  /// For a value that did not fit, the largest magnitude that it should have had, if that is known.
  std::optional<double> true_max;
};

/// The totals of one op in one module, or (with `op` empty) of a module and all below it.
struct Site {
  std::string scope;
  std::string op;
  std::string dtype;
  int64_t calls = 0;
  Stats stats;
  double headroom = 0;  ///< bits from the largest value to the format's limit; Inf for no value
};

/// Work that the watch could not read, or a suspect about which it has no evidence.
struct Unobserved {
  std::string op;
  std::string reason;
  int64_t count = 0;
};

struct Counts {
  int64_t ops = 0;       ///< ops that read or wrote floating-point data
  int64_t observed = 0;  ///< ops whose output was scanned
  int64_t excluded = 0;  ///< ops left out by `include` and `exclude`
  int64_t dropped_ops = 0;
  int64_t dropped_findings = 0;
  int64_t dropped_notes = 0;
  int64_t dropped_sites = 0;  ///< calls that found no room in the table of sites
};

namespace detail {
struct ReportData;
}

/// An immutable result: cheap to copy, and safe to read from several threads.
class HALFWATCH_API Report {
 public:
  /// A report of nothing, which is not ok.
  Report();
  explicit Report(std::shared_ptr<const detail::ReportData> data);

  /// No finding, and the work was really observed.
  [[nodiscard]] bool ok() const;
  [[nodiscard]] const std::optional<Finding>& first() const;
  /// Earliest origin first, and those of `min_headroom_bits` last.
  [[nodiscard]] const std::vector<Finding>& findings() const;
  /// Suspects that were acquitted or allowed, and near misses.
  [[nodiscard]] const std::vector<Finding>& notes() const;
  /// The most recent ops, oldest first.
  [[nodiscard]] const std::vector<OpRecord>& ops() const;
  /// Tightest headroom first.
  [[nodiscard]] const std::vector<Site>& sites() const;
  [[nodiscard]] std::vector<Site> modules() const;
  [[nodiscard]] const std::vector<Unobserved>& unobserved() const;
  /// What the user should know although it does not bear on the verdict.
  [[nodiscard]] const std::vector<std::string>& warnings() const;
  [[nodiscard]] const Counts& counts() const;
  [[nodiscard]] const std::string& label() const;
  [[nodiscard]] std::optional<int> rank() const;
  /// The format that a forecast is for; empty for a watch.
  [[nodiscard]] const std::string& target() const;

  [[nodiscard]] std::string to_text(bool colour = false) const;
  /// One line for each op.
  [[nodiscard]] std::string to_table() const;
  [[nodiscard]] std::string to_json() const;
  [[nodiscard]] std::string to_html() const;

  static Report from_json(std::string_view json);
  static Report load(const std::filesystem::path& path);
  /// Writes HTML if the name ends in ".html", else JSON. A failure leaves the old file whole.
  void save(const std::filesystem::path& path) const;

 private:
  friend struct detail::ReportData;
  std::shared_ptr<const detail::ReportData> data_;
};

HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Finding& finding);
HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Report& report);

/// One report from those of several ranks or runs. Faults come before their receivers.
HALFWATCH_API Report merge(const std::vector<Report>& reports);

/// Where two runs part ways. A side is absent if that run has no such op.
struct Difference {
  std::optional<OpRecord> a;
  std::optional<OpRecord> b;
  std::string reason;
};

HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Difference& difference);

/// The first op whose statistics differ by more than `tolerance`, as a share of the op's largest
/// value. Casts that only one run has are passed over. Throws Error if either report has no ops or
/// has dropped some.
HALFWATCH_API std::optional<Difference> diff(const Report& a, const Report& b,
                                             double tolerance = 0.05);

/// A site that is worse off than in a baseline.
struct Regression {
  std::string scope;
  std::string op;
  std::optional<Finding> finding;  ///< the new one; absent if the site only lost headroom
  std::string dtype;               ///< these three are for lost headroom
  double baseline_headroom = 0;
  double headroom = 0;
};

HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Regression& regression);

/// The sites that gained a finding, then those that lost more than `bits` of headroom, tightest
/// first. Throws Error if the two reports cannot be compared, as when they share no site.
HALFWATCH_API std::vector<Regression> regressions(const Report& baseline, const Report& report,
                                                  double bits = 1);

/// What OnFinding::raise throws.
class HALFWATCH_API FindingError : public Error {
 public:
  explicit FindingError(const Finding& finding);
  [[nodiscard]] const Finding& finding() const { return *finding_; }

 private:
  std::shared_ptr<const Finding> finding_;
};

}  // namespace halfwatch
