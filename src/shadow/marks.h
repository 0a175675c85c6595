#pragma once

#include "shadow/block.h"

namespace halfwatch::detail {

/// Which elements of a storage are off, and by how much, on the storage's device. It stands in for
/// a replay whose operands are too large to keep, and takes at most 16 bits for an element where a
/// patch takes 128. An error has the precision of bf16, a quarter of what counts as rounding.
class Marks {
 public:
  /// The codes of a stretch of the storage, which the next block is likely to lie in too.
  struct Decoded {
    int64_t begin = 0;
    at::Tensor codes;
  };

  /// If they would take more than `room` bytes, the later errors are left out, and then add()
  /// fails.
  Marks(int64_t elements, int64_t room, c10::Device device)
      : elements_(elements), room_(room), device_(device) {}

  /// The codes of elements, which are sound where `off` is 0.
  static at::Tensor encode(const at::Tensor& off, const at::Tensor& truth,
                           const at::Tensor& actual);

  /// For the elements from `begin` on, which come after all that were added. Each true value may be
  /// off by `slack`. Booleans in place of codes say only which elements are off.
  bool add(int64_t begin, const at::Tensor& codes, double slack = 0);

  [[nodiscard]] int64_t bytes() const { return bytes_; }
  /// Whether each true value is known.
  [[nodiscard]] bool exact() const { return !has_unknown_ && slack_ == 0; }
  /// Booleans. Undefined if the block lies too far apart to tell.
  [[nodiscard]] at::Tensor off_in(const Block& block) const;
  /// `bound` is the most that an element is now known to be off by.
  [[nodiscard]] std::optional<Estimate> true_values(const Block& block, const at::Tensor& actual,
                                                    double bound, Decoded& last) const;
  /// Of exact marks: puts the true values in place of `values`. Returns whether any differ.
  bool correct(std::span<const int64_t> offsets, std::span<double> values) const;

 private:
  struct Chunk {
    int64_t begin;
    int64_t end;
    /// Of those that are off: from `begin` if they are few, and else a byte for every eight
    /// elements. Undefined if they are most.
    at::Tensor places;
    at::Tensor codes;  // one for each place, or undefined
  };

  [[nodiscard]] at::Tensor codes_of(const Block& block, Decoded& last) const;

  int64_t elements_;
  int64_t room_;
  c10::Device device_;
  int64_t bytes_ = 0;
  double slack_ = 0;
  bool has_unknown_ = false;
  std::vector<Chunk> chunks_;
};

}  // namespace halfwatch::detail
