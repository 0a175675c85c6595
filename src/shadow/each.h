#pragma once

// A formula for every element of some fp64 tensors. It is written once, as a generic lambda. On the
// host it is one loop, where a tensor op for each of its steps would be as many passes over memory.
// On a device it is given the tensors themselves.

#include <ATen/TensorIterator.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/abs.h>
#include <ATen/ops/where.h>

#include <bit>
#include <cstring>

namespace halfwatch::detail {
namespace lanes {

using Doubles = double __attribute__((vector_size(16)));
using Flags = decltype(Doubles() < Doubles());

/// Two elements, with as much of a tensor's interface as formulas use.
struct Pair {
  Pair(Doubles both) : both(both) {}       // NOLINT(*-explicit-*)
  Pair(double each) : both{each, each} {}  // NOLINT(*-explicit-*)

  static Pair from(const char* memory) {
    Doubles both{};
    std::memcpy(&both, memory, sizeof(both));
    return both;
  }

  friend Pair operator+(Pair a, Pair b) { return a.both + b.both; }
  friend Pair operator-(Pair a, Pair b) { return a.both - b.both; }
  friend Pair operator*(Pair a, Pair b) { return a.both * b.both; }
  friend Flags operator<(Pair a, Pair b) { return a.both < b.both; }
  friend Flags operator<=(Pair a, Pair b) { return a.both <= b.both; }
  friend Flags operator>(Pair a, Pair b) { return a.both > b.both; }
  friend Flags operator!=(Pair a, Pair b) { return a.both != b.both; }
  friend Pair abs(Pair a) { return std::bit_cast<Doubles>(a.bits() & ~Pair(-0.0).bits()); }
  friend Pair where(Flags first, Pair a, Pair b) {
    return std::bit_cast<Doubles>((first & a.bits()) | (~first & b.bits()));
  }

  [[nodiscard]] Flags bits() const { return std::bit_cast<Flags>(both); }

  Doubles both;
};

template <class Formula, size_t... kInput>
void apply(const Formula formula, char* const* data, const int64_t* strides, int64_t count,
           int64_t rows, std::index_sequence<kInput...> /*inputs*/) {
  constexpr size_t kTensors = 1 + sizeof...(kInput);
  const std::array steps{strides[0], strides[1 + kInput]...};
  for (int64_t row = 0; row < rows; ++row) {
    const std::array firsts{data[0] + row * strides[kTensors],
                            data[1 + kInput] + row * strides[kTensors + 1 + kInput]...};
    const auto element = [&](size_t tensor, int64_t place) {
      return reinterpret_cast<double*>(firsts[tensor] + place * steps[tensor]);
    };
    int64_t i = 0;
    if (std::ranges::count(steps, sizeof(double)) == kTensors) {
      const auto two = [&](size_t tensor) { return firsts[tensor] + i * sizeof(double); };
      for (; i + 2 <= count; i += 2) {
        const Pair result = formula(Pair::from(two(1 + kInput))...);
        std::memcpy(two(0), &result.both, sizeof(Doubles));
      }
    }
    for (; i < count; i += 2) {
      const int64_t j = std::min(i + 1, count - 1);
      const Pair result =
          formula(Pair(Doubles{*element(1 + kInput, i), *element(1 + kInput, j)})...);
      *element(0, i) = result.both[0];
      *element(0, j) = result.both[1];
    }
  }
}

}  // namespace lanes

/// The lesser of two values in a formula, or the first if either is NaN.
inline auto at_most(const auto& value, const auto& most) {
  return where(value > most, most, value);
}

/// The tensors broadcast. One branch of each `where` must come from them.
template <class Formula, std::same_as<at::Tensor>... Tensors>
at::Tensor each(const Formula& formula, const Tensors&... tensors) {
  if (!(tensors.is_cpu() && ...)) return formula(tensors...);
  at::TensorIteratorConfig config;
  config.add_owned_output(at::Tensor());
  (config.add_const_input(tensors), ...);
  at::TensorIterator iterator = config.build();
  TORCH_CHECK(iterator.dtype() == at::kDouble);
  iterator.for_each([&](char** data, const int64_t* strides, int64_t count, int64_t rows) {
    lanes::apply(formula, data, strides, count, rows, std::index_sequence_for<Tensors...>());
  });
  return iterator.output();
}

}  // namespace halfwatch::detail
