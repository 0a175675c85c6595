#include "naming/frame.h"

#include <ATen/ThreadLocalPythonObjects.h>

#include <cstring>

#include "naming/host.h"

namespace halfwatch::detail {
namespace {

using Objects = at::impl::ThreadLocalPythonObjects;

// Its own interface would take two lookups by name at every op, and more at every module's call.
using Map = std::unordered_map<std::string, std::shared_ptr<c10::SafePyObject>>;
static_assert(std::is_standard_layout_v<Objects> && sizeof(Objects) == sizeof(Map));

constexpr std::string_view kKey = "halfwatch";

struct ThreadObjects {
  Map* map = nullptr;
  bool gone = false;  // destructors may run ops after LibTorch's thread-local state has gone
};
constinit thread_local ThreadObjects objects;

[[gnu::noinline]] Map* find_objects() {
  if (objects.gone) return nullptr;
  objects.map = &reinterpret_cast<Map&>(const_cast<Objects&>(Objects::get_state()));
  // Made after LibTorch's map, and so destroyed before it.
  thread_local const struct End {
    ~End() { objects = {.gone = true}; }
  } end;
  return objects.map;
}

[[gnu::always_inline]] inline std::shared_ptr<c10::SafePyObject>* slot() {
  Map* map = objects.map;
  if (map == nullptr) map = find_objects();
  if (map == nullptr) return nullptr;
  for (auto& [name, object] : *map) {
    if (name.size() == kKey.size() && std::memcmp(name.data(), kKey.data(), kKey.size()) == 0)
      return &object;
  }
  return nullptr;
}

}  // namespace

std::shared_ptr<Frame> top_frame() {
  const auto* const top = slot();
  return top != nullptr ? std::static_pointer_cast<Frame>(*top) : nullptr;
}

void set_top_frame(std::shared_ptr<Frame> frame) {
  if (auto* const top = slot()) {
    // The old frame may own Python objects, whose destructors must find the new one in place.
    const std::shared_ptr<c10::SafePyObject> old = std::exchange(*top, std::move(frame));
  } else if (!objects.gone) {
    Objects::set(std::string(kKey), std::move(frame));
  }
}

const Frame* current_frame() {
  const auto* const held = slot();
  const auto* const top = held != nullptr ? static_cast<const Frame*>(held->get()) : nullptr;
  if (top == nullptr || !top->for_other_tasks) return top;
  const std::shared_ptr<Frame> own = own_task_frame();
  return own ? own.get() : top->for_other_tasks.get();
}

std::shared_ptr<Frame> own_task_frame() {
  std::shared_ptr<Frame> frame = host() != nullptr ? host()->task_frame() : nullptr;
  while (frame && frame->ended) frame = frame->outer_in_task.lock();
  return frame && frame->thread == std::this_thread::get_id() ? frame : nullptr;
}

}  // namespace halfwatch::detail
