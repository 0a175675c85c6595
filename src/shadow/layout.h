#pragma once

// Sets of an op's parts, and where their elements lie.

#include <bit>
#include <vector>

#include "trace/step.h"

namespace halfwatch::detail {

/// A set of parts, by number.
class Parts {
 public:
  explicit Parts(int64_t count, bool all = false);

  void add(int64_t part) { words_[part / 64] |= uint64_t{1} << (part % 64); }
  /// Adds `first + i` for each bit i that is set.
  void add(int64_t first, uint64_t bits) {
    words_[first / 64] |= bits << (first % 64);
    const uint64_t rest = first % 64 != 0 ? bits >> (64 - first % 64) : 0;
    if (rest != 0) words_[first / 64 + 1] |= rest;
  }
  [[nodiscard]] bool has(int64_t part) const {
    return ((words_[part / 64] >> (part % 64)) & 1U) != 0;
  }
  /// Returns whether it was in the set.
  bool take(int64_t part) {
    const uint64_t bit = uint64_t{1} << (part % 64);
    return (std::exchange(words_[part / 64], words_[part / 64] & ~bit) & bit) != 0;
  }
  void invert();
  /// With so many parts in place of each.
  [[nodiscard]] Parts repeated(int64_t times) const;
  Parts& operator|=(const Parts& other);
  Parts& operator&=(const Parts& other);
  /// Of all the parts, in the set or not.
  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] int64_t size() const;
  [[nodiscard]] std::optional<int64_t> first() const;
  [[nodiscard]] bool empty() const { return !first(); }

  template <class Fn>
  void for_each(const Fn& fn) const {
    for (size_t i = 0; i < words_.size(); ++i) {
      for (uint64_t word = words_[i]; word != 0; word &= word - 1)
        fn(static_cast<int64_t>(64 * i) + std::countr_zero(word));
    }
  }

 private:
  int64_t count_;
  std::vector<uint64_t> words_;
};

/// A cut laid over memory.
class Layout {
 public:
  /// Elements at `offset + i * stride`, for i below `count`, of the parts `part + i * part_stride`.
  struct Run {
    int64_t offset;
    int64_t stride;
    int64_t count;
    int64_t part;
    int64_t part_stride;
  };

  Layout(const Cut& cut, at::IntArrayRef strides, int64_t offset);

  /// Visits every element, in the order of memory.
  void for_each_run(c10::function_ref<void(const Run&)> fn) const;
  [[nodiscard]] int64_t first_of(int64_t part) const;
  /// The offsets of the parts' elements, part after part.
  [[nodiscard]] std::vector<int64_t> offsets(std::span<const int64_t> parts) const;
  /// The part that has the element. No two elements may share their memory, and there are no gaps.
  [[nodiscard]] int64_t part_at(int64_t offset) const;

 private:
  struct Dim {
    int64_t size;
    int64_t stride;
    int64_t part_stride;
  };
  using Dims = c10::SmallVector<Dim, 8>;  // innermost first

  static Dims merged(const Dims& dims);

  int64_t offset_;
  Dims parts_;
  Dims inner_;
  Dims by_memory_;
};

}  // namespace halfwatch::detail
