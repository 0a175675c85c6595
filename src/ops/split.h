#pragma once

// How an op falls into parts that can be run alone: elements, rows, queries or samples.

#include <functional>
#include <span>
#include <vector>

#include "ops/op.h"

namespace halfwatch::detail {

class OpCall;

/// One way through a tensor: along its dimension `dim` in steps of `step`, or nowhere.
struct Axis {
  static constexpr int64_t kBroadcast = -1;

  int64_t size;
  int64_t dim;
  int64_t step = 1;
};
using Axes = c10::SmallVector<Axis, 6>;

int64_t size_of(const Axes& axes);
/// Dimensions [begin, end) of a tensor.
Axes axes_of(const Operand& tensor, int64_t begin, int64_t end);
/// The output's axes as an operand has them, whose dimensions are `shift` further to the left.
Axes aligned(Axes axes, const Operand& operand, int64_t shift);
inline Axes nowhere(int64_t size) { return {{size, Axis::kBroadcast}}; }
Axes join(std::initializer_list<Axes> lists);

/// One tensor's share of each part. Both lists have the outermost axis first.
struct Cut {
  Axes parts;           // their sizes multiply to the number of parts
  Axes inner;           // the elements of one part
  bool shared = false;  // all the parts of a group read the same elements, as they do a weight's

  [[nodiscard]] int64_t inner_size() const { return size_of(inner); }
  /// The same elements in the same order, each as a part.
  [[nodiscard]] Cut by_element() const { return {join({parts, inner}), {}}; }
};

/// The cut that has all of a tensor in each part.
Cut uncut(const Operand& tensor, int64_t parts = 1);

/// The cut that has a part for each place along that dimension.
Cut by_dim(const Operand& tensor, int64_t dim);

/// How a convolution's output rows, along its first spatial dimension, lie over those of its input.
struct Window {
  int64_t stride;
  int64_t padding;
  int64_t taps;  // with the gaps of a dilation
  int64_t input_rows;
  int64_t output_rows;
};

/// For a split with no limit on a part's share of a weight.
inline constexpr int64_t kAnyTile = std::numeric_limits<int64_t>::max() / 64;

struct Split {
  enum class Way : uint8_t {
    call,     // the op, on the parts
    copy,     // the output is the first operand
    folded,   // on each stretch of a part, and then on the results
    moved,    // once, on the numbers of the elements; each tensor is cut by its own elements
    formula,  // of a fused kernel, by element; its inputs are not cut
  };
  using Adapt = std::function<void(std::vector<c10::IValue>& args, std::span<const int64_t> parts)>;

  /// Of a matmul: each part is alpha times a row times a block of the weight, plus beta times a
  /// bias. All are places among the inputs, and the weight's is that after `left`.
  struct Product {
    size_t left;
    bool transposed;  // the weight's inner axes are columns and then depth
    std::optional<size_t> bias;
    double alpha;
    double beta;
  };

  explicit Split(Cut output, Way way = Way::call)
      : parts(size_of(output.parts)), group(parts), output(std::move(output)), way(way) {}

  int64_t parts;
  int64_t group;            // this many parts in a row can be run together
  std::vector<Cut> inputs;  // one for each of the call's
  Cut output;
  Way way;
  Adapt adapt;                   // makes the other arguments fit the parts
  std::optional<Window> window;  // if set, the first input is cut by its own rows
  std::optional<Product> product;
  std::optional<size_t> named_by;  // an input that lists the parts of a group which read anything
  int64_t leading = 0;             // dimensions of size 1 that the op wants before the others
  int64_t scratch = 0;    // elements that the kernel needs for one part, beyond its tensors
  bool by_item = false;   // the op is asked only for this output, as for one item of a list
  bool averages = false;  // a shorter stretch of a fold counts for less
  bool ranks = false;     // the output is places in the first input, among which ties are free
};

/// How many of a matrix's columns make a block of about `tile` elements. It divides their number.
int64_t block_width(int64_t columns, int64_t depth, int64_t tile);

Split unsplit(const OpCall& call);
// These are absent if they do not suit the call.
std::optional<Split> by_element(const OpCall& call);
/// By each slice along the argument `dim`. With `listed`, an integer operand is a list of places.
std::optional<Split> along_dim(const OpCall& call, bool listed = false);
/// By the `count` leading dimensions of the first input and of the output.
std::optional<Split> by_leading_dims(const OpCall& call, int64_t count);
/// Makes a reduction of one operand run on stretches of each part, and then on their results.
Split folded(const OpCall& call, Split coarse);
/// By each channel of all samples, which the op is given as a channel of one.
std::optional<Split> by_whole_channel(const OpCall& call);
/// By the samples of each group of channels.
std::optional<Split> by_channel(const OpCall& call);

}  // namespace halfwatch::detail
