#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

namespace halfwatch::detail {

/// Disjoint sets of the numbers below a size.
class Partition {
 public:
  explicit Partition(size_t size) : parent_(size) { std::iota(parent_.begin(), parent_.end(), 0); }

  size_t find(size_t item) {
    while (parent_[item] != item) item = parent_[item] = parent_[parent_[item]];
    return item;
  }
  void join(size_t a, size_t b) { parent_[find(a)] = find(b); }

 private:
  std::vector<size_t> parent_;
};

}  // namespace halfwatch::detail
