#pragma once

// What a run in fp32 shows of each node, and what it gives when their results are changed.

#include <halfwatch/detail/program.h>

#include <algorithm>
#include <limits>
#include <map>
#include <set>

#include "core/format.h"
#include "ops/op.h"

namespace halfwatch::detail {

/// The narrow format's range, less the margin at both ends.
struct Room {
  Room(at::ScalarType dtype, double margin_bits);

  at::ScalarType dtype;
  const Limits* format;
  double margin;  // as a factor
  double most;
  double least;
  double lowest;  // for a mask: half the limit, so that a score or a second mask can be added
};

/// Of the finite elements of fp32 tensors, over all calls.
struct Spread {
  double min = 0;
  double max = 0;
  double min_abs = std::numeric_limits<double>::infinity();
  double faintest = std::numeric_limits<double>::infinity();  // peak, of those that are not zero

  void add(const at::Tensor& tensor);
  void cover(const Spread& other);
  [[nodiscard]] double peak() const { return std::max(max, -min); }
};

struct Facts {
  struct Argument {
    Spread range;
    std::optional<double> number;  // the largest in magnitude
    bool varies = false;           // as a number
    bool given = false;            // it is not None
    bool tensor = false;           // and does not stand for a number
    bool indices = false;          // of 32 or 64 bits
  };

  struct Node {
    int64_t calls = 0;
    std::vector<Argument> args;
    Spread result;
    bool aliases = true;        // each result shared memory with an argument
    bool other_floats = false;  // it met fp64, complex or narrow tensors, or sparse ones
    double work = 0;            // multiplications in matmuls, convolutions and attention
    bool outer_product = false;
    int64_t matrix = 0;   // the elements of a matmul's second operand
    double outlier = 0;   // the largest in its result, of those that stand far above the rest
    double inner = 0;     // see peak_inside
    bool grows = false;   // with a size that has no limit at which the program was run
    int64_t weights = 0;  // the elements of a weight that is not tied to an earlier one
  };

  struct Value {
    bool seen = false;
    bool real = false;  // it held fp32
    // Only for rescaling, of what a node has written to it:
    Spread range;
    // The least root mean square of a row, and of one that is in range.
    double quietest = std::numeric_limits<double>::infinity();
    double quietest_in_range = std::numeric_limits<double>::infinity();
  };

  std::vector<Node> nodes;
  std::vector<Value> values;
  std::vector<std::pair<size_t, size_t>> ties;  // weights that share memory
  bool to_rescale = false;                      // so the fewest ops are to be wide
};

/// Changes to the results of some nodes.
struct Experiment {
  using Planted = std::map<size_t, double>;

  Planted planted{};            // their largest element gets this magnitude
  std::set<size_t> squeezed{};  // they have only as much range as there is room
  std::set<size_t> flushed{};   // their small elements have as few digits as in the narrow format
};

class Observer {
 public:
  /// It gathers no facts while any node is squeezed or flushed.
  Observer(const Program& program, const Room& room, Experiment experiment = {});

  void saw(size_t index, Arguments args, Arguments results);
  /// The program in fp32, under this observer.
  Runner watch() { return program_.observed(std::bind_front(&Observer::saw, this)); }

  Facts facts;

 private:
  void note_result(size_t index, size_t ordinal, const at::Tensor& tensor);
  void note_weights(size_t index, const Tensors& tensors);

  const Program& program_;
  const Room& room_;
  Experiment experiment_;
  std::map<const void*, size_t> weights_;
};

}  // namespace halfwatch::detail
