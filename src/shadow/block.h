#pragma once

// Elements of a storage in the form in which tensor ops read them, on the storage's own device.

#include <span>

#include "shadow/layout.h"

namespace halfwatch::detail {

/// Some of an op's parts: `count` in a row from `first` on, or those `listed`, which are in order.
struct Selection {
  static Selection of(std::span<const int64_t> parts);

  int64_t first = 0;
  int64_t count = 0;
  std::span<const int64_t> listed{};
};

/// Some elements of a block.
struct Places {
  std::vector<int64_t> in_block;
  std::vector<int64_t> offsets;
};

class Block {
 public:
  /// The parts' elements, in the shape [parts, inner...]. A shared cut gives [inner...].
  Block(const Cut& cut, at::IntArrayRef strides, int64_t offset, const Selection& parts);

  bool operator==(const Block& other) const {
    return std::tie(offset_, sizes_, strides_, inner_rank_, count_) ==
               std::tie(other.offset_, other.sizes_, other.strides_, other.inner_rank_,
                        other.count_) &&
           firsts_.is_same(other.firsts_);
  }

  /// Of that axis of the cut's inner ones.
  [[nodiscard]] Block narrowed(size_t inner_axis, int64_t first, int64_t count) const;

  /// The same elements with the two dimensions swapped, if it is a matrix that lies by columns.
  [[nodiscard]] std::optional<Block> transposed() const;

  /// From the storage behind `memory`, with `shift` added to each offset. It may be a view.
  [[nodiscard]] at::Tensor read(const at::Tensor& memory, int64_t shift = 0) const;
  /// Puts `values`, which are in that order, where read() would find them.
  void write(const at::Tensor& memory, int64_t shift, const at::Tensor& values) const;
  /// Each element's offset.
  [[nodiscard]] at::Tensor offsets(c10::Device device) const;

  /// Calls `fn(place, offset, count)` for each stretch of neighbours in memory. Returns false, with
  /// no call, if its last dimension is not such a stretch.
  bool for_each_run(c10::function_ref<void(int64_t, int64_t, int64_t)> fn) const;

  [[nodiscard]] int64_t numel() const { return c10::multiply_integers(shape()); }
  /// The offsets lie between these.
  [[nodiscard]] int64_t begin() const { return offset_; }
  [[nodiscard]] int64_t end() const;

 private:
  [[nodiscard]] Shape shape() const;

  int64_t offset_;
  Shape sizes_;  // the parts' dimensions, unless they are listed, and then the inner ones
  Shape strides_;
  size_t inner_rank_;
  int64_t count_;      // of parts; 0 for a shared cut
  at::Tensor firsts_;  // on the host: where each listed part begins, from `offset_`
};

/// A copy in fp64, or the tensor itself.
at::Tensor in_fp64(const at::Tensor& tensor);

/// True values in fp64. Where they are not all known, each may be off by its `slack`.
struct Estimate {
  at::Tensor values;
  at::Tensor slack{};  // undefined if all are exact
};

}  // namespace halfwatch::detail
