#pragma once

// The envelope that reports and plans share.

#include <halfwatch/error.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace halfwatch::detail {

using Json = nlohmann::ordered_json;

/// `what` is "report" or "plan".
Json new_document(std::string_view what, int version);
std::string write_document(const Json& document, int indent);

/// Throws Error unless the text is such a document, of a version up to `newest`.
Json parse_document(std::string_view text, std::string_view what, int newest);

/// Throws Error, naming the key, if it is missing or of the wrong type.
template <class T>
T field(const Json& object, const char* key) {
  const auto found = object.is_object() ? object.find(key) : object.end();
  if (found == object.end()) throw Error(std::string("'") + key + "' is missing");
  try {
    return found->template get<T>();
  } catch (const Json::exception&) {
    throw Error(std::string("'") + key + "' has the wrong type");
  }
}

template <class T>
std::optional<T> optional_field(const Json& object, const char* key) {
  if (!object.contains(key) || object.at(key).is_null()) return std::nullopt;
  return field<T>(object, key);
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace halfwatch::detail
