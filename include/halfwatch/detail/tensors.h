#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <halfwatch/error.h>
#include <halfwatch/stats.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <tuple>
#include <type_traits>
#include <vector>

namespace halfwatch::detail {

using Tensors = std::vector<at::Tensor>;
using Computation = std::function<Tensors()>;

HALFWATCH_API void gather_ivalue(const c10::IValue& value, Tensors& found);

/// Finds the tensors in a result: a tensor, an IValue, or optionals, tuples and ranges of those.
template <class T>
void gather(const T& value, Tensors& found) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) found.push_back(value);
  } else if constexpr (std::is_same_v<T, c10::IValue>) {
    gather_ivalue(value, found);
  } else if constexpr (requires { std::tuple_size<T>::value, std::get<0>(value); }) {
    std::apply([&](const auto&... part) { (gather(part, found), ...); }, value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) gather(*value, found);
  } else if constexpr (requires {
                         typename T::value_type;
                         value.begin(), value.end();
                       }) {
    if constexpr (std::is_class_v<typename T::value_type>) {
      for (const typename T::value_type& part : value) gather(part, found);
    }
  }
}

/// Counts the floating-point numbers in a result, alone or in optionals, tuples and ranges.
template <class T>
void count_numbers(const T& value, Stats& counts) {
  if constexpr (std::is_floating_point_v<T> || std::is_same_v<T, at::Half> ||
                std::is_same_v<T, at::BFloat16>) {
    const auto number = static_cast<double>(value);
    ++counts.numel;
    counts.nan += std::isnan(number) ? 1 : 0;
    counts.zeros += number == 0 ? 1 : 0;
    if (std::isinf(number)) ++(number > 0 ? counts.pos_inf : counts.neg_inf);
  } else if constexpr (requires { std::tuple_size<T>::value, std::get<0>(value); }) {
    std::apply([&](const auto&... part) { (count_numbers(part, counts), ...); }, value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    if (value.has_value()) count_numbers(*value, counts);
  } else if constexpr (std::ranges::input_range<const T>) {
    using Part = std::ranges::range_value_t<const T>;
    if constexpr (!std::is_same_v<Part, T> && !std::is_integral_v<Part>) {
      for (const Part& part : value) count_numbers(part, counts);
    }
  }
}

/// What a function has returned.
struct Result {
  Tensors tensors{};
  Stats numbers{};  // only the counts
};

template <class T>
Result result_of(const T& output) {
  Result result;
  gather(output, result.tensors);
  count_numbers(output, result.numbers);
  return result;
}

template <class Fn>
Computation computation(Fn& fn) {
  return [&fn] {
    Tensors found;
    if constexpr (std::is_void_v<std::invoke_result_t<Fn&>>) {
      fn();
    } else {
      gather(fn(), found);
    }
    return found;
  };
}

}  // namespace halfwatch::detail
