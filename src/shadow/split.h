#pragma once

// How an op falls into parts that can be run alone: elements, rows, queries or samples.

#include <bit>
#include <vector>

#include "trace/step.h"

namespace halfwatch::detail {

/// One way through a tensor: along its dimension `dim` in steps of `step`, or nowhere.
struct Axis {
  static constexpr int64_t kBroadcast = -1;

  int64_t size;
  int64_t dim;
  int64_t step = 1;
};
using Axes = c10::SmallVector<Axis, 6>;

/// One tensor's share of each part. Both lists have the outermost axis first.
struct Cut {
  Axes parts;           // their sizes multiply to the number of parts
  Axes inner;           // the elements of one part
  bool shared = false;  // all the parts of a group read the same elements, as they do a weight's

  [[nodiscard]] int64_t inner_size() const;
  /// The same elements in the same order, each as a part.
  [[nodiscard]] Cut by_element() const;
};

/// How a convolution's output rows, along its first spatial dimension, lie over those of its input.
struct Window {
  /// The input row that the `tap`-th row of the window covers. One outside the input is padding.
  [[nodiscard]] int64_t row(int64_t output_row, int64_t tap) const {
    return output_row * stride - padding + tap;
  }

  int64_t stride;
  int64_t padding;
  int64_t taps;  // with the gaps of a dilation
  int64_t input_rows;
  int64_t output_rows;
};

struct Split {
  enum class Call : uint8_t {
    as_it_is,
    none,       // the output is the first operand
    along_dim,  // `dim` must name the inner axes
    attention,  // a causal mask must be spelled out
    channels,   // on one group of channels
    folded,     // on each stretch of a part, and then on the results
    moved,      // once, on the numbers of the elements; each tensor is cut by its own elements
    formula,    // of a fused kernel, by element; its inputs are not cut
  };

  int64_t parts = 1;
  int64_t group = 1;        // this many parts in a row can be run together
  std::vector<Cut> inputs;  // one for each of the step's
  Cut output;
  std::optional<Window> window{};  // if set, the first input is cut by its own rows
  Call call = Call::as_it_is;
  int64_t leading = 0;  // dimensions of size 1 that the op wants before the others
  int64_t scratch = 0;  // elements that the kernel needs for one part, beyond its tensors
};

/// Weights are cut into blocks of at most `tile` elements. An op that cannot be split is one part.
Split split(const Step& step, const Value& output, int64_t tile);
Split unsplit(const Step& step, const Value& output);
Split by_formula(const Step& step, const Value& output);
/// A costlier way, for an op whose parts are too large. `coarse` itself if there is none.
Split split_further(const Step& step, const Value& output, Split coarse);

/// The cut that has all of a tensor in its one part.
Cut uncut(const Value& value);

struct Equation {
  std::vector<std::string> inputs;
  std::string output;
};
/// Of an einsum that names its output.
std::optional<Equation> equation_of(const Step& step);

/// A set of parts, by number.
class Parts {
 public:
  explicit Parts(int64_t count, bool all = false);

  void add(int64_t part) { words_[part / 64] |= uint64_t{1} << (part % 64); }
  [[nodiscard]] bool has(int64_t part) const {
    return ((words_[part / 64] >> (part % 64)) & 1U) != 0;
  }
  /// Returns whether it was in the set.
  bool take(int64_t part) {
    const uint64_t bit = uint64_t{1} << (part % 64);
    return (std::exchange(words_[part / 64], words_[part / 64] & ~bit) & bit) != 0;
  }
  void invert();
  Parts& operator|=(const Parts& other);
  Parts& operator&=(const Parts& other);
  [[nodiscard]] int64_t size() const;
  [[nodiscard]] bool empty() const { return size() == 0; }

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
