#include "inputs/made_up.h"

#include <ATen/ops/full.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>
#include <fmt/format.h>

#include <cmath>
#include <regex>

#include "inputs/dtypes.h"
#include "inputs/torch_archive.h"
#include "render/words.h"

namespace halfwatch::inputs {
namespace {

/// The least and greatest values that can be drawn. Narrow floats are drawn in fp32.
std::pair<double, double> bounds_of(at::ScalarType dtype) {
  constexpr double kExact = 0x1p53;
  switch (dtype) {
    case at::kBool:
      return {0, 1};
    case at::kByte:
      return {0, UINT8_MAX};
    case at::kInt:
      return {INT32_MIN, INT32_MAX};
    case at::kLong:
      return {-kExact, kExact};
    case at::kDouble:
      return {std::numeric_limits<double>::lowest(), std::numeric_limits<double>::max()};
    default:
      return {std::numeric_limits<float>::lowest(), std::numeric_limits<float>::max()};
  }
}

}  // namespace

std::optional<at::Tensor> made_up(const std::string& text, double most_elements) {
  static const std::regex spec(
      fmt::format(R"((\d{{1,12}}(?:[x,]\d{{1,12}})*)(?::(\w+)(?::({0})(?:\.\.({0}))?)?)?)",
                  R"([-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?)"));
  std::smatch parts;
  if (text.size() > 256 || !std::regex_match(text, parts, spec)) return std::nullopt;
  std::vector<int64_t> shape;
  double elements = 1;
  std::istringstream sizes(parts[1]);
  for (int64_t size = 0; sizes >> size; sizes.ignore()) {
    shape.push_back(size);
    elements *= static_cast<double>(std::max<int64_t>(size, 1));
  }
  if (elements > most_elements) {
    refuse(text,
           fmt::format("a made-up input has at most {} elements", detail::number(most_elements)));
  }
  const at::ScalarType dtype = parts[2].matched ? dtype_named(parts[2]) : at::kFloat;
  const bool floating = c10::isFloatingType(dtype);
  if (!parts[3].matched) return (floating ? at::randn(shape) : at::full(shape, 1)).to(dtype);

  const auto low = number_in<double>(parts[3].str());
  const auto high = parts[4].matched ? number_in<double>(parts[4].str()) : low;
  const auto [least, greatest] = bounds_of(dtype);
  if (!low || !high || *low < least || *high > greatest || (floating && *high - *low > greatest))
    refuse(text, fmt::format("the range does not fit {}", parts[2].str()));
  if (*high < *low) refuse(text, "the range ends before it starts");
  if (floating) {
    const at::ScalarType drawn = dtype == at::kDouble ? at::kDouble : at::kFloat;
    return at::full(shape, 0.0, drawn).uniform_(*low, *high).to(dtype);
  }
  if (std::trunc(*low) != *low || std::trunc(*high) != *high)
    refuse(text, fmt::format("{} takes whole numbers", parts[2].str()));
  return at::randint(static_cast<int64_t>(*low), static_cast<int64_t>(*high) + 1, shape).to(dtype);
}

}  // namespace halfwatch::inputs
