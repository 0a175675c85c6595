#pragma once

#include <ATen/core/Tensor.h>

#include <charconv>
#include <optional>
#include <string>

namespace halfwatch::inputs {

template <class Number>
std::optional<Number> number_in(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

/// "1x16", "1x16:int64", "1x16:int64:1..100" or "1x16:fp32:1e4". Absent for any other text. Throws
/// Error for a bad dtype or range, or more than `most_elements`.
std::optional<at::Tensor> made_up(const std::string& text, double most_elements = 4e9);

}  // namespace halfwatch::inputs
