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

/// What went wrong in a finding.
enum class Kind : uint8_t {
  overflow,           ///< A finite result did not fit the format.
  underflow,          ///< A result or a scalar was flushed to zero, and it mattered.
  collapse,           ///< The true result fits, but a kernel overflowed inside and gave zeros.
  nan,                ///< An op made NaN, or hit a pole, from sound operands.
  bad_input,          ///< Inf or NaN came from a weight, an input or another process.
  uninitialized,      ///< Memory from `empty` was read before it was written.
  scalar_overflow,    ///< The op threw because a scalar does not fit the format.
  dtype_mismatch,     ///< The op threw because its operands differ in dtype.
  unsupported_dtype,  ///< The op threw because it has no kernel for the dtype.
  precision_loss,     ///< Rounding ruined a result in compare(), or undid an optimizer's step.
  near_miss,          ///< The values fit, with little headroom.
};

/// The kind's name as it is spelled here, such as "overflow".
HALFWATCH_API std::string_view to_string(Kind kind);
/// Prints the kind's name.
HALFWATCH_API std::ostream& operator<<(std::ostream& out, Kind kind);

/// A tensor that an op read or wrote.
struct TensorSummary {
  std::string dtype;           ///< The format's name, such as "fp16" or "fp8_e4m3fn".
  std::vector<int64_t> shape;  ///< The size of each dimension.
  std::optional<Stats> stats;  ///< Its statistics, or none if it was never scanned.
  std::string name;            ///< For an operand, its argument's name in the op's schema.
  std::string from;            ///< For an operand, the op that wrote it or the weight's name.
};

/// One op that a watch saw.
struct OpRecord {
  int64_t index = 0;  ///< Its number, from 1, among the ops on floating-point data.
  std::string op;     ///< Its name, such as "aten::pow", with no overload.
  std::string scope;  ///< The path of the module or Scope that it ran in.
  std::vector<TensorSummary> outputs;  ///< What it wrote.
};

/// A fault, blamed on the op where it began. A note has the same form.
struct Finding {
  Kind kind = Kind::overflow;  ///< What went wrong.
  std::string op;              ///< The op's name, such as "aten::pow", with no overload.
  std::string scope;  ///< The path of its module or Scope, such as "encoder.block.7.layer.0".
  int64_t index = 0;  ///< The op's number, as in OpRecord.
  /// The "file:line" of your code that called the op, or empty. For C++ with no debug information
  /// it is "function (binary+offset), under file:line", with the line of the Scope or watch.
  std::string source;
  std::vector<TensorSummary> operands;  ///< What the op read.
  std::vector<TensorSummary> outputs;   ///< What the op wrote.
  std::string reason;                   ///< Why the value is bad: the `why` line of the text.
  std::string consequence;              ///< What became of it: the `effect` line.
  std::string remedy;                   ///< What to change: the `fix` line.
  std::vector<OpRecord> before;         ///< The last few ops before this one.
  std::vector<OpRecord> trail;          ///< The ops that carried the fault to where it was judged.
  int64_t count = 1;                    ///< How often this kind arose at this op and scope.
  bool received = false;                ///< Whether the bad value came from another process.
  std::optional<int> rank;  ///< The rank of the process that found it, if that is known.
  std::string label;        ///< The label of the watch that found it.
  std::string capture;      ///< The file that it was saved to, or empty.
  /// What the verdict rests on: "replay", "bound", "mask", "statistics" or "exception". Empty in a
  /// stored report that does not say.
  std::string evidence;
  std::vector<std::string> callers;  ///< A few of your frames above `source`, innermost first.
  std::string module;                ///< The module's path, also where a Scope overrides it.
  /// For a value that did not fit, the largest magnitude that it should have had, if that is known.
  std::optional<double> true_max;
  int64_t step = 0;  ///< The step of a training run in which it first arose, from 0.
};

/// The totals of one op in one module, or of a module and all below it.
struct Site {
  std::string scope;    ///< The module's path.
  std::string op;       ///< The op's name, or empty for a whole module.
  std::string dtype;    ///< The format that the headroom is for; empty for a whole module.
  int64_t calls = 0;    ///< How many calls were added up.
  Stats stats;          ///< The statistics of all their outputs together.
  double headroom = 0;  ///< Bits from the largest value to the format's limit; Inf for no value.
};

/// The headroom of one module's own ops over a training run.
struct History {
  std::string scope;  ///< The module's path.
  /// At most 192, ascending. An old one stands for all the steps since the one before it.
  std::vector<int64_t> steps;
  std::vector<double> headroom;  ///< The least in each of those, in bits; -Inf for an overflow.
};

/// A module whose values have been climbing steadily towards the limit of their format.
struct Trend {
  std::string scope;          ///< The module's path.
  std::string op;             ///< The op of it that gets there first.
  int64_t step = 0;           ///< The last step at which it was seen in range.
  double headroom = 0;        ///< The bits that it had left then.
  int64_t overflow_step = 0;  ///< About when it overflows, if it goes on so.
};

/// Work that the watch could not read, or a suspect about which it has no evidence.
struct Unobserved {
  std::string op;      ///< The op, or the name that the work was declared under.
  std::string reason;  ///< Why it could not be read or settled.
  int64_t count = 0;   ///< How often that happened.
};

/// How much a watch saw, and what its limits made it drop.
struct Counts {
  int64_t ops = 0;               ///< Ops that read or wrote floating-point data.
  int64_t observed = 0;          ///< Ops whose output was scanned.
  int64_t excluded = 0;          ///< Ops left out by `include` and `exclude`.
  int64_t dropped_ops = 0;       ///< Old ops that are not in Report::ops(), because of `max_ops`.
  int64_t dropped_findings = 0;  ///< Findings past `max_findings`.
  int64_t dropped_notes = 0;     ///< Notes past `max_findings`.
  int64_t dropped_sites = 0;     ///< Calls that found no room under `max_sites`.
  int64_t unsampled = 0;         ///< Requests or steps that ran with no watch.
  int64_t unexplained = 0;       ///< Bad results whose cause no watch saw.
  int64_t not_reproduced = 0;    ///< Bad results that were right when the request ran again.
};

namespace detail {
struct ReportData;
}

/// The result of a watch. It is immutable, cheap to copy, and safe to read from several threads.
class HALFWATCH_API Report {
 public:
  /// A report of nothing, which is not ok.
  Report();
  /// For halfwatch's own use.
  explicit Report(std::shared_ptr<const detail::ReportData> data);

  /// Whether there is no finding, at least one op was scanned, and nothing went unobserved.
  [[nodiscard]] bool ok() const;
  /// The finding to look at first, if there is any.
  [[nodiscard]] const std::optional<Finding>& first() const;
  /// All findings, earliest first. Rounded subnormals, then `min_headroom_bits`, come last.
  [[nodiscard]] const std::vector<Finding>& findings() const;
  /// Suspect values that proved harmless or were allowed, and near misses.
  [[nodiscard]] const std::vector<Finding>& notes() const;
  /// The most recent ops, oldest first.
  [[nodiscard]] const std::vector<OpRecord>& ops() const;
  /// The totals of each op in each module, tightest headroom first.
  [[nodiscard]] const std::vector<Site>& sites() const;
  /// The totals of each module with all below it, tightest headroom first.
  [[nodiscard]] std::vector<Site> modules() const;
  /// The headroom of each module from step to step, tightest first. Gradients are left out, and so
  /// are ops that have overflowed with no harm done. Empty if no step has ended.
  [[nodiscard]] std::vector<History> history() const;
  /// The modules that are on their way to an overflow, soonest first. It is no part of the verdict.
  [[nodiscard]] std::vector<Trend> trends() const;
  /// What could not be read or settled, and why.
  [[nodiscard]] const std::vector<Unobserved>& unobserved() const;
  /// What the user should know although it does not bear on the verdict.
  [[nodiscard]] const std::vector<std::string>& warnings() const;
  /// How many ops were seen, and what was dropped.
  [[nodiscard]] const Counts& counts() const;
  /// The name that Options::label gave the run.
  [[nodiscard]] const std::string& label() const;
  /// The rank of the process, if that is known.
  [[nodiscard]] std::optional<int> rank() const;
  /// The format that a forecast is for; empty for a watch.
  [[nodiscard]] const std::string& target() const;

  /// The report as `operator<<` prints it, with ANSI colours if asked.
  [[nodiscard]] std::string to_text(bool colour = false) const;
  /// A table with one line for each op.
  [[nodiscard]] std::string to_table() const;
  /// The whole report, in the format that load() reads.
  [[nodiscard]] std::string to_json() const;
  /// One page with a chart and tables, which works offline.
  [[nodiscard]] std::string to_html() const;

  /// Reads what to_json() gave. Throws Error if the text is no report.
  static Report from_json(std::string_view json);
  /// Reads a report that was saved as JSON. Throws Error if the file is no report.
  static Report load(const std::filesystem::path& path);
  /// Writes HTML if the name ends in ".html", else JSON. A failure leaves the old file whole.
  void save(const std::filesystem::path& path) const;

 private:
  friend struct detail::ReportData;
  std::shared_ptr<const detail::ReportData> data_;
};

/// Prints the finding as a report shows it.
HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Finding& finding);
/// Prints the op, its module, and when it would overflow.
HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Trend& trend);
/// Prints the verdict, the findings and their fixes.
HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Report& report);

/// Joins the reports of several ranks or runs. A fault comes before the ranks that received it.
HALFWATCH_API Report merge(const std::vector<Report>& reports);

/// Where two runs part ways. A side is absent if that run has no such op.
struct Difference {
  std::optional<OpRecord> a;  ///< The op in the first run.
  std::optional<OpRecord> b;  ///< The op in the second run.
  std::string reason;         ///< How they differ.
};

/// Prints both ops and how they differ.
HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Difference& difference);

/// The first op whose statistics differ by more than `tolerance`, as a share of the op's largest
/// value. Casts that only one run has are passed over. Throws Error if either report has no ops or
/// has dropped some.
HALFWATCH_API std::optional<Difference> diff(const Report& a, const Report& b,
                                             double tolerance = 0.05);

/// A site that is worse off than in a baseline.
struct Regression {
  std::string scope;               ///< The site's module path.
  std::string op;                  ///< The site's op.
  std::optional<Finding> finding;  ///< The new finding; absent if the site only lost headroom.
  std::string dtype;               ///< For lost headroom, the format.
  double baseline_headroom = 0;    ///< For lost headroom, the bits that the baseline had.
  double headroom = 0;             ///< For lost headroom, the bits that are left.
};

/// Prints the site and what got worse.
HALFWATCH_API std::ostream& operator<<(std::ostream& out, const Regression& regression);

/// The sites that gained a finding, then those that lost more than `bits` of headroom, tightest
/// first. Throws Error if the two reports cannot be compared, as when they share no site.
HALFWATCH_API std::vector<Regression> regressions(const Report& baseline, const Report& report,
                                                  double bits = 1);

/// What OnFinding::raise throws.
class HALFWATCH_API FindingError : public Error {
 public:
  /// Its message is the finding's text.
  explicit FindingError(const Finding& finding);
  /// The finding that was raised.
  [[nodiscard]] const Finding& finding() const { return *finding_; }

 private:
  std::shared_ptr<const Finding> finding_;
};

}  // namespace halfwatch
