#pragma once

// Decides what a solver is asked, and which of its answers a repair takes.

#include <memory>

#include "repair/needs.h"
#include "repair/scaled.h"

namespace halfwatch::detail {

/// The keys of the nodes whose rows matter even below the range. Rows that are all but dead would
/// call for multiplications that change nothing.
std::set<std::string> quiet_rows_that_matter(const Graph& graph, const Facts& facts,
                                             const Room& room, Harmless may_flush);

class Rescaler {
 public:
  struct Outcome {
    bool good;
    bool has_finding;
  };
  /// Runs the program as it is now scaled, with these units wide.
  using Attempt = c10::function_ref<Outcome(const Reasons&, std::string_view purpose)>;

  /// `facts` cover all that must fit.
  Rescaler(const Program& program, Facts facts, const Room& room, Allowances allowances);

  /// Returns what no scale serves, which is what it has attempted last.
  Reasons begin(Attempt attempt);
  /// What has turned out to be wide needs no multiplications to fit. Rewords its reasons.
  void finish(Reasons& chosen, Attempt attempt);
  [[nodiscard]] const Scaled& scaled() const { return *scaled_; }

 private:
  /// Scales all that is not in `wide`. Returns that, and what does not fit even so.
  Reasons solve(Reasons wide);

  const Program& program_;
  Facts facts_;
  const Room& room_;
  Allowances allowances_;
  Reasons unscalable_;
  std::unique_ptr<Scaled> scaled_;
};

}  // namespace halfwatch::detail
