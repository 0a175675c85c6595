#pragma once

#include "shadow/part_call.h"

namespace halfwatch::detail {

/// Runs an op again with LibTorch's own kernels, in fp64 on its own device, a tile at a time. It
/// costs a few nanoseconds for every element, suspect or not. Its members throw NoReplay, and need
/// a NoHookGuard around them.
class DenseReplayer {
 public:
  /// For each input that is not sound: the true values of a block of it, which holds `actual`.
  using Truth = std::function<Estimate(const Block& block, const at::Tensor& actual)>;

  struct Operands {
    std::vector<Truth> truths;
    double carried = HUGE_VAL;  // the most that their errors can do to an element of the output
    /// If set, the op has lost nothing itself in the elements of a larger magnitude.
    std::optional<double> sound_above{};
  };

  /// Null if the op cannot be replayed so, or not in `budget` bytes.
  static std::unique_ptr<DenseReplayer> of(const Step& step, const Value& output,
                                           const Limits* limit, int64_t budget, Operands operands);

  [[nodiscard]] const Split& split() const { return split_; }
  /// Whether the parts of the output, and the elements of each, follow one another in memory.
  [[nodiscard]] bool in_memory_order() const;
  /// How many parts from that one on make a tile.
  [[nodiscard]] int64_t tile_at(int64_t part) const;
  /// So many elements are best worked on at a time.
  [[nodiscard]] int64_t tile() const { return tile_; }

  /// In the shape [parts, elements]. The parts are of one group. Unless `corrected`, the op is
  /// given the operands that it had.
  Estimate run(const Selection& parts, bool corrected = true);
  /// What the op gives for that block of its output, if that takes no more than `room` bytes.
  std::optional<Estimate> values_of(const Block& block, int64_t& room);

  /// The most that each element of an input which is not sound is off by, for the parts' share of
  /// it and a stretch of its first inner axis.
  [[nodiscard]] at::Tensor errors_in(size_t input, const Selection& parts, int64_t first,
                                     int64_t count) const;

  /// Of a tensor of the step, as the op saw it.
  [[nodiscard]] Block block_in(const Value& value, const Cut& cut, const Selection& parts) const;
  [[nodiscard]] at::Tensor tensor_of(const Value& value) const;

 private:
  /// A matmul's tile is this much larger, since all of its rows share one reading of the weight.
  static constexpr int64_t kRowsShare = 32;

  enum class Terms : uint8_t { actual_values, true_values, errors };

  /// An input's elements where they lie now, and where they lay in its storage.
  struct Share {
    [[nodiscard]] Share narrowed(size_t axis, int64_t first, int64_t count) const {
      return {input, held.narrowed(axis, first, count), in_storage.narrowed(axis, first, count)};
    }

    size_t input;
    Block held;
    Block in_storage;
  };

  DenseReplayer(PartCall call, Split split, int64_t tile, Operands operands);

  [[nodiscard]] Share share_of(size_t input, const Selection& parts) const;
  [[nodiscard]] Estimate truth_of(const Share& share, const at::Tensor& actual) const;
  [[nodiscard]] Estimate read(const Share& share, bool corrected) const;
  [[nodiscard]] at::Tensor call(std::vector<at::Tensor> operands, const Selection& parts) const;
  Estimate evaluate(std::span<const Estimate> operands, const Selection& parts);
  Estimate multiply(const Selection& rows, bool corrected);
  [[nodiscard]] Estimate read_terms(const Share& share, Terms terms) const;
  /// Of the `picked` columns, or of all if that is undefined.
  Estimate sum_terms(const Selection& rows, Terms terms, const at::Tensor& picked);
  [[nodiscard]] bool lies_like_operands() const;
  [[nodiscard]] int64_t parts_in_a_stretch() const;
  std::optional<Estimate> from_stretch(const Block& block, int64_t& room);

  PartCall call_;
  const Step& step_;
  Split split_;
  int64_t tile_;
  Operands operands_;
  std::vector<std::pair<int64_t, Estimate>> shared_;  // for each input, of the latest group
  // The latest rows of a matmul, as the operands that it had give them.
  std::pair<std::optional<Block>, at::Tensor> wide_rows_;
  // The stretch of the output's storage that was worked out last.
  int64_t begin_ = 0;
  Estimate stretch_;
};

}  // namespace halfwatch::detail
