#pragma once

#include <halfwatch/detail/tensors.h>
#include <halfwatch/report.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "core/data.h"
#include "core/summary.h"
#include "core/thresholds.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {

/// What a watch holds against the wide run, although that has done as fp32 would. The watch works
/// out true values from rounded operands, and the plan's are better. Where a softmax picks among
/// huge scores, the two part ways.
class Excuses {
 public:
  Excuses() = default;
  /// `leaks` if an op that no plan can widen has read an Inf.
  Excuses(const Report& wide, bool leaks, const Tensors& results) {
    const NoHookGuard no_hook;
    const bool ruined = std::ranges::any_of(results, [](const at::Tensor& result) {
      if (!result.is_floating_point()) return false;
      const Stats seen = stats(result);
      return non_finite(seen) > 0 || all_zero(seen);
    });
    if (leaks || ruined) return;
    for (const Finding& finding : wide.findings()) {
      if (is_carried(finding)) findings_.emplace(finding.kind, finding.scope, finding.op);
    }
    unsettled_ = !wide.unobserved().empty();
  }

  [[nodiscard]] bool cover(const Finding& finding) const {
    return findings_.contains({finding.kind, finding.scope, finding.op}) && is_carried(finding);
  }

  [[nodiscard]] bool cover(const Report& report) const {
    if (report.ok()) return true;
    int64_t unobserved = 0;
    for (const Unobserved& work : report.unobserved()) unobserved += work.count;
    return (report.first() || !report.unobserved().empty()) &&
           std::ranges::all_of(report.findings(), [&](const Finding& one) { return cover(one); }) &&
           unobserved == (unsettled_ ? ReportData::of(report).unsettled : 0);
  }

 private:
  /// An fp16 overflow that a later op has brought back into range, or fp32's own underflow.
  static bool is_carried(const Finding& finding) {
    if (finding.outputs.empty() || finding.trail.empty()) return false;
    if (finding.kind == Kind::underflow) return finding.outputs[0].dtype == "fp32";
    return finding.kind == Kind::overflow && finding.outputs[0].dtype == "fp16" &&
           finding.true_max.value_or(0) < kWideLimit &&
           std::ranges::none_of(
               finding.trail.back().outputs,
               [](const TensorSummary& output) {
                 return non_finite(output.stats.value_or(Stats())) > 0;
               });
  }

  std::set<std::tuple<Kind, std::string, std::string>> findings_;
  bool unsettled_ = false;
};

}  // namespace halfwatch::detail
