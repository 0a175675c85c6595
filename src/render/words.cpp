#include "render/words.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "core/summary.h"

namespace halfwatch::detail {
namespace {

/// The length of the character at the start of `text`, or 0 if it is not one to print.
size_t printable_length(std::string_view text) {
  const auto provenance = static_cast<unsigned char>(text[0]);
  if (provenance < 0x80) return provenance >= 0x20 && provenance != 0x7f ? 1 : 0;
  const size_t length = std::countl_one(provenance);
  if (length < 2 || length > 4 || length > text.size()) return 0;
  uint32_t code = provenance & (0x7fU >> length);
  for (const unsigned char next : text.substr(1, length - 1)) {
    if ((next & 0xc0U) != 0x80) return 0;
    code = code << 6U | (next & 0x3fU);
  }
  const uint32_t least = length == 2 ? 0xa0 : length == 3 ? 0x800 : 0x10000;
  const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
  const bool invalid = code < least || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff);
  return reorders || invalid ? 0 : length;
}

}  // namespace

std::string number(double value) {
  const double size = std::abs(value);
  if (size >= 1000 && size < 1e6) return fmt::format("{:.0f}", value);
  std::string text = fmt::format("{:.3g}", value);
  const size_t e = text.find('e');
  if (e == std::string::npos || !std::isfinite(value)) return text;
  return fmt::format("{}e{}", text.substr(0, e), std::stoi(text.substr(e + 1)));
}

std::string specials(const Stats& stats) {
  std::vector<std::string> parts;
  if (stats.nan > 0) parts.push_back(fmt::format("{} NaN", stats.nan));
  if (stats.pos_inf > 0) parts.push_back(fmt::format("{} +Inf", stats.pos_inf));
  if (stats.neg_inf > 0) parts.push_back(fmt::format("{} -Inf", stats.neg_inf));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string damage(const Stats& stats) {
  if (non_finite(stats) > 0)
    return fmt::format("holds {} in {} elements", specials(stats), stats.numel);
  if (stats.zeros > 0) return fmt::format("collapsed to zero, {} of {}", stats.zeros, stats.numel);
  return "is finite but wrong";
}

std::string type_of(const TensorSummary& tensor) {
  const std::string dtype =
      tensor.dtype.starts_with("fp") ? "f" + tensor.dtype.substr(2) : tensor.dtype;
  return fmt::format("{}[{}]", dtype, fmt::join(tensor.shape, ","));
}

std::string range_of(const TensorSummary& tensor) {
  if (!tensor.stats) return "not scanned";
  const Stats& stats = *tensor.stats;
  if (all_zero(stats)) return "all zero";
  std::string special = specials(stats);
  if (std::isnan(stats.min)) return special;
  return fmt::format("{} .. {}{}{}", number(stats.min), number(stats.max),
                     special.empty() ? "" : ", ", special);
}

std::string printable(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const size_t length = printable_length(text);
    safe += length > 0 ? std::string(text.substr(0, length))
                       : fmt::format("\\x{:02x}", static_cast<unsigned char>(text[0]));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return safe;
}

}  // namespace halfwatch::detail
