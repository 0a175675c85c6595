#pragma once

// Headroom from step to step, in bounded memory.

#include <halfwatch/report.h>

#include <string>
#include <unordered_map>
#include <vector>

namespace halfwatch::detail {

/// As a report stores it.
struct HistoryData {
  struct Row {
    std::string scope;
    std::string op;
    std::vector<double> headroom;  // one for each of `steps`; NaN where the op gave no value
  };

  /// Ascending. An old one stands for the steps since the one before, and has their least headroom.
  std::vector<int64_t> steps;
  std::vector<Row> rows;
};

class HistoryTable {
 public:
  explicit HistoryTable(int64_t max_rows) : max_rows_(max_rows) {}

  void add(int64_t step, std::string_view scope, std::string_view op, double headroom);
  void add(const HistoryData& other);
  [[nodiscard]] const HistoryData& data() const { return data_; }

 private:
  size_t column_of(int64_t step);
  void thin();

  size_t max_rows_;
  HistoryData data_;
  std::unordered_map<std::string, size_t> index_;
  std::string key_;
};

}  // namespace halfwatch::detail
