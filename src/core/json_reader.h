#pragma once

// Reading JSON that anyone may have written.

#include <halfwatch/error.h>

#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

namespace halfwatch::detail {

using Parsed = nlohmann::json;

/// Calls `read` with the text's value. Throws Error, which may end in `advice`, if the text is not
/// JSON, is shaped like no file of ours, or does not fit in memory.
void read_json(std::string_view text, std::string_view advice,
               const std::function<void(const Parsed&)>& read);

/// Throws Error, naming the key, if it is missing.
inline const Parsed& member(const Parsed& object, const char* key) {
  const auto found = object.is_object() ? object.find(key) : object.end();
  if (found == object.end()) throw Error(std::string("'") + key + "' is missing");
  return *found;
}

/// Throws Error, naming the key, if it is missing or of the wrong type.
template <class T>
T field(const Parsed& object, const char* key) {
  const Parsed& value = member(object, key);
  try {
    return value.template get<T>();
  } catch (const Parsed::exception&) {
    throw Error(std::string("'") + key + "' has the wrong type");
  }
}

template <class T>
std::optional<T> optional_field(const Parsed& object, const char* key) {
  if (!object.contains(key) || object.at(key).is_null()) return std::nullopt;
  return field<T>(object, key);
}

}  // namespace halfwatch::detail
