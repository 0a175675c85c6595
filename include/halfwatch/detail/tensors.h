#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <halfwatch/error.h>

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

/// Whether a result holds Inf or NaN as a number, alone or in optionals, tuples and ranges.
template <class T>
bool has_non_finite_number(const T& value) {
  if constexpr (std::is_floating_point_v<T> || std::is_same_v<T, at::Half> ||
                std::is_same_v<T, at::BFloat16>) {
    return !std::isfinite(static_cast<double>(value));
  } else if constexpr (requires { std::tuple_size<T>::value, std::get<0>(value); }) {
    return std::apply([](const auto&... part) { return (has_non_finite_number(part) || ...); },
                      value);
  } else if constexpr (requires { value.has_value(), *value; }) {
    return value.has_value() && has_non_finite_number(*value);
  } else if constexpr (std::ranges::input_range<const T>) {
    using Part = std::ranges::range_value_t<const T>;
    if constexpr (!std::is_same_v<Part, T> && !std::is_integral_v<Part>)
      return std::ranges::any_of(value,
                                 [](const Part& part) { return has_non_finite_number(part); });
  }
  return false;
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
