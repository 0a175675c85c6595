#include "torch_private/thread_state.h"

#include <ATen/ThreadLocalPythonObjects.h>

namespace halfwatch::detail {
namespace {

using Objects = at::impl::ThreadLocalPythonObjects;
static_assert(std::is_standard_layout_v<Objects> && sizeof(Objects) == sizeof(thread_state::Map));

constinit thread_local bool map_is_gone = false;

}  // namespace

thread_state::Map* thread_state::find_map() {
  if (map_is_gone) return nullptr;
  known_map = &reinterpret_cast<Map&>(const_cast<Objects&>(Objects::get_state()));
  // Made after LibTorch's map, and so destroyed before it.
  thread_local const struct End {
    ~End() {
      known_map = nullptr;
      map_is_gone = true;
    }
  } end;
  return known_map;
}

void carry(std::shared_ptr<Carried> object) {
  if (auto* const place = carried()) {
    // The old one may own Python objects, whose destructors must find the new one in place.
    const std::shared_ptr<c10::SafePyObject> old = std::exchange(*place, std::move(object));
  } else if (!map_is_gone) {
    Objects::set(std::string(thread_state::kKey), std::move(object));
  }
}

}  // namespace halfwatch::detail
