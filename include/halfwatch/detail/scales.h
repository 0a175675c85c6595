#pragma once

// Rescaling stores each value times 2^-exponent. The library measures what must fit, and a solver
// outside it chooses the exponents.

#include <halfwatch/error.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace halfwatch::detail {

/// What a program's values are to fit, in their true size.
struct Ranges {
  /// Those that share memory have the same members.
  struct Value {
    size_t storage = 0;  // one of those values
    double peak = 0;
    double quietest = std::numeric_limits<double>::infinity();  // row, of those that matter
    bool real = false;                                          // it is in fp32 in the original
    bool unscaled = false;                                      // its exponent must be 0
    bool unlimited = false;  // it is wide, or may leave the range
    bool mask = false;
  };

  enum class Access : uint8_t {
    multiplied,  // if need be
    as_stored,
    zeros,  // which have any exponent
  };

  struct Operand {
    size_t position;
    size_t value;
    double peak;
    Access access;
  };

  struct Node {
    std::vector<Operand> operands;
    std::vector<size_t> masks;  // the positions of numbers that are masks
    double inside = 0;          // the peak of its inner values, if they are narrow
    bool wide = false;
    bool view = false;
    bool opaque = false;  // no rule holds for it
  };

  std::vector<Value> values;
  std::vector<Node> nodes;
  double most = 0;
  double least = 0;
};

struct Scales {
  struct Node {
    std::vector<int> operands;      // as it reads each of those in Ranges
    std::map<size_t, int> numbers;  // by position
    std::vector<size_t> epsilons;   // the numbers that may be raised, so that they are not zero
    std::set<size_t> guarded;       // the later nodes that would read one of those as zero
    int inside = 0;
    int lift = 0;  // of a mean: its result is multiplied by 2^lift before it is rounded
  };

  std::vector<int> values;
  std::vector<Node> nodes;
  std::set<size_t> inverses;  // the storages that hold one over the root of a raised epsilon
};

/// How an op carries an exponent, in the notation of src/ops/exponents.h, or nothing.
/// `op` has no "aten::". `power` is that of pow, or 0 if it is a tensor.
HALFWATCH_API std::string exponent_rule(std::string_view op, std::string_view overload,
                                        double power);

using Solver = std::function<Scales(const Ranges&)>;

}  // namespace halfwatch::detail
