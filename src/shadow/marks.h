#pragma once

#include "shadow/block.h"

namespace halfwatch::detail {

/// Which elements of a storage are off, and to eight bits by how much, on the storage's device. It
/// stands in for a replay whose operands are too large to keep, and takes at most nine bits for an
/// element where a patch takes 128.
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

  /// For the elements from `begin` on, which come after all that were added. `off` is booleans.
  /// `errors` are the true values less the actual ones, give or take `slack`, or undefined.
  bool add(int64_t begin, const at::Tensor& off, const at::Tensor& errors = {}, double slack = 0);

  [[nodiscard]] int64_t bytes() const { return bytes_; }
  /// Booleans. Undefined if the block lies too far apart to tell.
  [[nodiscard]] at::Tensor off_in(const Block& block) const;
  /// `bound` is the most that an element is now known to be off by.
  [[nodiscard]] std::optional<Estimate> true_values(const Block& block, const at::Tensor& actual,
                                                    double bound, Decoded& last) const;

 private:
  struct Chunk {
    int64_t begin;
    int64_t end;
    at::Tensor places;  // from `begin` if they are few, and else a byte for every eight elements
    at::Tensor codes;   // one for each element that is off, or undefined
    double most = 0;    // the error that the highest code stands for
  };

  [[nodiscard]] at::Tensor codes_of(const Block& block, Decoded& last) const;
  void decode(const Chunk& chunk, const at::Tensor& codes) const;

  int64_t elements_;
  int64_t room_;
  c10::Device device_;
  int64_t bytes_ = 0;
  double most_ = 0;  // of all chunks
  double slack_ = 0;
  std::vector<Chunk> chunks_;
};

}  // namespace halfwatch::detail
