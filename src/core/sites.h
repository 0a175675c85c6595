#pragma once

#include <halfwatch/report.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace halfwatch::detail {

/// The largest magnitude over the format's limit, which is infinite if there is an Inf. A mask
/// needs no headroom, so in a tensor that holds one only the positive values count.
double reach_of(const Stats& stats, double limit, bool mask);

/// Statistics added up by scope, op and dtype, for at most `capacity` of those.
class SiteTable {
 public:
  explicit SiteTable(int64_t capacity) : capacity_(capacity) {}

  void add(std::string_view scope, std::string_view op, std::string_view dtype, int64_t calls,
           const Stats& stats, double headroom);
  /// Tightest headroom first, and otherwise in the order first seen.
  [[nodiscard]] std::vector<Site> sorted() const;
  [[nodiscard]] size_t capacity() const { return capacity_; }
  [[nodiscard]] int64_t dropped() const { return dropped_; }

 private:
  size_t capacity_;
  int64_t dropped_ = 0;
  std::vector<Site> sites_;
  std::unordered_map<std::string, size_t> index_;
  std::string key_;
};

}  // namespace halfwatch::detail
