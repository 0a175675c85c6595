#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <halfwatch/error.h>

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
