#pragma once

#include <c10/util/FunctionRef.h>

#include <bit>

#include "trace/step.h"

namespace halfwatch::detail {

/// Where each element of an op that only moves elements came from. Elements are counted in
/// row-major order. The op itself tells: it is run in fp32, on numbers in place of the values.
class MoveMap {
 public:
  static constexpr int64_t kMostBytes = int64_t{1} << 31;

  static int64_t bytes(const Step& step, const Value& output);
  /// Absent if the op cannot be run so. `host` gives its integer and boolean operands.
  static std::optional<MoveMap> of(const Step& step, const Value& output,
                                   c10::function_ref<at::Tensor(const Value&)> host);

  /// Which of the input's elements this one of the output is. Negative for none.
  [[nodiscard]] int64_t place_in(size_t input, int64_t element) const {
    const int64_t number = std::bit_cast<int32_t>(numbers_[element]);
    return number < firsts_[input + 1] ? number - firsts_[input] : -1;
  }
  /// Its value, if it is from no operand, as padding is.
  [[nodiscard]] std::optional<double> constant(int64_t element) const {
    const int64_t number = std::bit_cast<int32_t>(numbers_[element]);
    if (number >= firsts_.front() && number < firsts_.back()) return std::nullopt;
    return numbers_[element];
  }

 private:
  /// As fp32, the numbers are the negative normal values nearest zero, which nobody pads with.
  std::vector<int64_t> firsts_{std::bit_cast<int32_t>(-std::numeric_limits<float>::min())};
  at::Tensor moved_;
  const float* numbers_ = nullptr;
};

}  // namespace halfwatch::detail
