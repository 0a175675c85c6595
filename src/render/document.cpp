#include "render/document.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/files.h"

namespace halfwatch::detail {
namespace {

constexpr int kDeepest = 32;
/// Objects keep their keys in order and search them one by one.
constexpr size_t kMostKeys = 256;

/// Refuses what would take long to parse, before parsing it.
void check_shape(std::string_view text) {
  std::vector<size_t> keys;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') quoted = !quoted;
    if (quoted) {
      i += c == '\\' ? 1 : 0;
    } else if (c == '[' || c == '{') {
      keys.push_back(0);
      if (keys.size() > kDeepest)
        throw Error(fmt::format("it is nested deeper than the limit of {}", kDeepest));
    } else if (!keys.empty() && (c == ']' || c == '}')) {
      keys.pop_back();
    } else if (!keys.empty() && c == ':' && ++keys.back() > kMostKeys) {
      throw Error(fmt::format("an object in it has more than the limit of {} keys", kMostKeys));
    }
  }
}

}  // namespace

Json new_document(std::string_view what, int version) {
  return {{"format", fmt::format("halfwatch.{}", what)}, {"version", version}};
}

std::string write_document(const Json& document, int indent) {
  return document.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

Json parse_document(std::string_view text, std::string_view what, int newest) {
  const std::string wanted = fmt::format("give a halfwatch {} in JSON", what);
  if (text.empty()) throw Error(fmt::format("it is empty; {}", wanted));
  if (std::ssize(text) > kLargestJson)
    throw Error(fmt::format("it is larger than the limit of {} MiB", kLargestJson >> 20));
  if (const auto content = guess_content(text); !content.empty())
    throw Error(fmt::format("it is {}; {}", content, wanted));
  check_shape(text);
  Json document;
  try {
    document = Json::parse(text);
  } catch (const Json::parse_error& error) {
    if (error.byte > text.size())
      throw Error(fmt::format("it is truncated; save the {} again", what));
    const auto line = 1 + std::ranges::count(text.substr(0, error.byte - 1), '\n');
    throw Error(fmt::format("it is not valid JSON at line {}; {}", line, wanted));
  } catch (const Json::out_of_range&) {
    throw Error("a number in it is out of range");
  }
  const Json format = document.is_object() ? document.value("format", Json()) : Json();
  if (format != fmt::format("halfwatch.{}", what)) {
    const bool ours = format == "halfwatch.report" || format == "halfwatch.plan";
    throw Error(ours ? fmt::format("it is a {}; {}", format.get<std::string>().substr(10), wanted)
                     : fmt::format(R"(it has no "format": "halfwatch.{}"; {})", what, wanted));
  }
  check_version(what, field<int64_t>(document, "version"), newest);
  return document;
}

}  // namespace halfwatch::detail
