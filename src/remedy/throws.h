#pragma once

#include <set>

#include "verdict/analyzer.h"

namespace halfwatch::detail {

/// Foresees the ops that would throw in a narrow format, by calling them in it.
class Throws {
 public:
  /// For each of a step's inputs, what may have left it in fp32, or null.
  using Sources = c10::SmallVector<const Op*, 3>;

  Throws(at::ScalarType target, Analyzer& analyzer, Scanner& scanner)
      : target_(target), analyzer_(analyzer), scanner_(scanner) {}

  /// A sure exception becomes a finding. For one that depends on what an fp32 run does not show,
  /// this returns the reason. Needs a NoHookGuard.
  std::string foresee(const Step& step, const Sources& sources);

 private:
  /// The message, or "" if it runs. With `report`, an exception is diagnosed.
  std::string call(const Step& step, const Sources& sources, bool report);

  at::ScalarType target_;
  Analyzer& analyzer_;
  Scanner& scanner_;
  std::set<const Op*> tried_;
};

}  // namespace halfwatch::detail
