#pragma once

// The rules for one element of a replayed op. They need no tensor, and change nothing.

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <optional>

#include "core/format.h"

namespace halfwatch::detail {

struct Element {
  double actual;  // what the op gave
  double wide;    // what it gives in fp64, for the operands that it had
  double truth;   // and for their true values
};

/// What the rules need to know of the op and its output.
struct Setting {
  const Limits* format = nullptr;  // null for integers and booleans
  double peak = 0;                 // of the output's finite values, or `scale` if that is larger
  double scale =
      0;  // 1 for probabilities, which are judged against that however small they all are
  double floor = 0;  // smaller errors are among the subnormals of the format that they came from
  double noise = 0;  // smaller results are left over from a cancellation
  double kernel_noise = 0;  // the same for the op's own kernel
  double coarse = 0;        // values below this are among the subnormals that are in question
  bool flushes = false;     // the op's own zeros are in question
  bool inside = false;      // so is what its kernel does inside
  bool hides = false;       // and a failure there may leave numbers other than zero
  bool only_flushes_inside = false;
  bool saturates = false;               // the output is at the limit of `format`
  bool grows = false;                   // it can overflow fp64 too
  bool mixes = false;                   // each element is made from a whole row
  bool mask = false;                    // the output holds a mask
  std::optional<double> masks_below{};  // if that overflows: no other value is lower
};

enum class Fate : uint8_t {
  sound,
  singular,    // Inf or NaN in any precision
  overflowed,  // here
  flushed,     // here
  collapsed,   // here, inside the kernel
  inherited,   // off because an operand was
};

/// Gives the largest finite magnitude in the element's row, which is seldom needed.
using RowPeak = c10::function_ref<double()>;

Fate classify(const Element& element, const Setting& setting, RowPeak row_peak);

enum class Harm : uint8_t {
  none,       // so far
  as_result,  // it is wrong if the program takes it as a result
  now,
};

/// Of an element that is not sound.
Harm weigh(const Element& element, Fate fate, const Setting& setting, RowPeak row_peak);

}  // namespace halfwatch::detail
