#pragma once

#include "core/data.h"

namespace halfwatch::detail {

/// Adds up reports, in bounded memory. The first findings to come are the ones kept.
class Totals {
 public:
  Totals(int64_t max_findings, int64_t max_sites)
      : max_findings_(max_findings), sites_(max_sites), history_(max_sites) {}

  void add(const Report& report);
  [[nodiscard]] ReportData data() const;

 private:
  int64_t max_findings_;
  bool empty_ = true;
  ReportData data_;
  SiteTable sites_;
  HistoryTable history_;
};

}  // namespace halfwatch::detail
