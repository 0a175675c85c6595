#include "render/document.h"

#include <fmt/format.h>

#include "core/files.h"

namespace halfwatch::detail {

Json new_document(std::string_view what, int version) {
  return {{"format", fmt::format("halfwatch.{}", what)}, {"version", version}};
}

std::string write_document(const Json& document, int indent) {
  return document.dump(indent, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

void read_document(std::string_view text, std::string_view what, int newest,
                   const std::function<void(const Parsed&)>& read) {
  const std::string wanted = fmt::format("give a halfwatch {} in JSON", what);
  if (text.empty()) throw Error(fmt::format("it is empty; {}", wanted));
  if (std::ssize(text) > kLargestJson)
    throw Error(fmt::format("it is larger than the limit of {} MiB", kLargestJson >> 20));
  if (const auto content = guess_content(text); !content.empty())
    throw Error(fmt::format("it is {}; {}", content, wanted));
  read_json(text, wanted, [&](const Parsed& document) {
    const auto format = document.is_object() ? document.find("format") : document.end();
    const std::string name =
        format != document.end() && format->is_string() ? format->get<std::string>() : "";
    if (name != fmt::format("halfwatch.{}", what)) {
      const bool ours = name == "halfwatch.report" || name == "halfwatch.plan";
      throw Error(ours ? fmt::format("it is a {}; {}", name.substr(10), wanted)
                       : fmt::format(R"(it has no "format": "halfwatch.{}"; {})", what, wanted));
    }
    check_version(what, field<int64_t>(document, "version"), newest);
    read(document);
  });
}

}  // namespace halfwatch::detail
