#pragma once

// What a fused kernel computes for one element of a tensor that it stores.

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/handling.h"
#include "core/name.h"

namespace halfwatch::detail {

struct Op;

/// An op of the model that was compiled, and where it stands in the source.
struct Place {
  const Op* op;
  NamePtr module;                  // null at the root
  std::vector<std::string> lines;  // innermost first
};

struct Function {
  /// Functions of one shape share their rules for ranges and errors.
  enum class Shape : uint8_t {
    cast,  // to a narrow format, which a kernel need not carry out
    negate,
    magnitude,
    add,
    subtract,
    multiply,
    divide,
    lesser,
    greater,
    monotone,    // and steepest at an end of any range
    saturating,  // monotone, bounded, and with a slope of at most 1.2
    wave,
    test,   // gives 0 or 1
    whole,  // gives a whole number
    other,
  };

  std::string_view name;
  Shape shape;
  int arity;
  double (*apply)(double, double);
  Handling handling{};
  bool positive = false;  // its exact result is never zero
};

/// Null if there is none of that name.
const Function* find_function(std::string_view name);

/// Operands are earlier instructions, by number.
struct Instruction {
  enum class Code : uint8_t {
    constant,
    size,     // the op's argument `argument`, a number
    element,  // the offset in the output of the element that is computed, or a scatter's point
    step,     // of a reduction: counts up to its operand
    load,     // from the op's argument `argument`, at the offset that its operand gives
    apply,
    where,
    reduce,   // with `function`: the term, the one value that the terms depend on, and the step
    reorder,  // a scan or a sort, which cannot be run again
    unknown,  // nor can this
  };
  static constexpr int32_t kNone = -1;

  /// Those that bring values, and not only an offset or a count.
  [[nodiscard]] size_t value_operands() const;

  Code code;
  std::array<int32_t, 3> operands{kNone, kNone, kNone};
  const Function* function = nullptr;
  double constant = 0;
  uint32_t argument = 0;
  const Place* place = nullptr;
  bool literal = false;  // it is one of a few numbers, and not data
};

struct Formula {
  /// In place of every element in turn, the kernel visits `count` points, and writes to `offset`.
  struct Scatter {
    int32_t count;
    int32_t offset;
    bool accumulates;
  };

  /// Works out what follows from the instructions, once they are all there.
  void finish(size_t arguments);

  [[nodiscard]] bool loads(size_t argument) const;
  /// The first op that computes with the argument, or null.
  [[nodiscard]] const Place* first_reader(size_t argument) const;

  std::vector<Instruction> instructions;
  int32_t result = 0;
  uint32_t target = 0;  // the argument that it writes
  std::optional<Scatter> scatter;

  bool replayable = true;
  bool only_copies = true;
  bool has_huge_literal = false;  // as a mask has
  /// For each argument, of all the functions that its values go through.
  std::vector<Handling> handling;
};

/// Of an op that stands for several: "fused::add+pow+mean".
inline constexpr std::string_view kFused = "fused::";

}  // namespace halfwatch::detail
