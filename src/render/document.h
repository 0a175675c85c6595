#pragma once

// The envelope that reports and plans share.

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "core/json_reader.h"

namespace halfwatch::detail {

using Json = nlohmann::ordered_json;

/// `what` is "report" or "plan".
Json new_document(std::string_view what, int version);
std::string write_document(const Json& document, int indent);

/// Calls `read` with the document. Throws Error unless the text is one, of a version up to
/// `newest`.
void read_document(std::string_view text, std::string_view what, int newest,
                   const std::function<void(const Parsed&)>& read);

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace halfwatch::detail
