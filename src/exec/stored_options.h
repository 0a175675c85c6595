#pragma once

// How the command hands its options to the processes of the same build. In CBOR, since a label or a
// path need not be UTF-8.

#include <nlohmann/json.hpp>

#include "core/option_table.h"

namespace halfwatch::detail::exec {

inline std::string store_options(const Options& options) {
  nlohmann::json all;
  for_each_option([&](const char* name, auto member, const char*, const char*) {
    const auto& value = options.*member;
    if constexpr (requires { value.has_value(); }) {
      if (value) all[name] = *value;
    } else {
      all[name] = value;
    }
  });
  std::string bytes;
  nlohmann::json::to_cbor(all, bytes);
  return bytes;
}

inline Options load_options(const std::string& bytes) {
  const auto all = nlohmann::json::from_cbor(bytes);
  Options options;
  for_each_option([&](const char* name, auto member, const char*, const char*) {
    auto& value = options.*member;
    if (!all.contains(name)) return;
    if constexpr (requires { value.has_value(); }) {
      all[name].get_to(value.emplace());
    } else {
      all[name].get_to(value);
    }
  });
  return options;
}

}  // namespace halfwatch::detail::exec
