#pragma once

// One object for each thread, which LibTorch carries into its autograd, at::launch and fork
// threads. It lies in the map of Python objects that torch keeps for the same purpose.

#include <c10/core/SafePyObject.h>

#include <cstring>
#include <memory>
#include <string>
#include <unordered_map>

namespace halfwatch::detail {

/// It passes for an empty Python object.
struct Carried : c10::SafePyObject {
  Carried() : SafePyObject(nullptr, nullptr) {}
};

namespace thread_state {

// The map's own interface would take two lookups by name at every op.
using Map = std::unordered_map<std::string, std::shared_ptr<c10::SafePyObject>>;
inline constexpr std::string_view kKey = "halfwatch";
inline constinit thread_local Map* known_map = nullptr;

/// Null once LibTorch's thread-local state has gone, which a destructor's ops may outlast.
Map* find_map();

}  // namespace thread_state

/// Where this thread's Carried lies, or null if it has never had one.
[[gnu::always_inline]] inline std::shared_ptr<c10::SafePyObject>* carried() {
  using thread_state::kKey;
  thread_state::Map* map = thread_state::known_map;
  if (map == nullptr) map = thread_state::find_map();
  if (map == nullptr) return nullptr;
  for (auto& [name, object] : *map) {
    if (name.size() == kKey.size() && std::memcmp(name.data(), kKey.data(), kKey.size()) == 0)
      return &object;
  }
  return nullptr;
}

void carry(std::shared_ptr<Carried> object);

}  // namespace halfwatch::detail
