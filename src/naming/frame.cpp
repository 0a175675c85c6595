#include "naming/frame.h"

#include <ATen/ThreadLocalPythonObjects.h>

#include "naming/host.h"

namespace halfwatch::detail {
namespace {

using Objects = at::impl::ThreadLocalPythonObjects;

/// Destructors may run ops after LibTorch's thread-local state is gone.
thread_local bool thread_ending = false;

constexpr std::string_view kKey = "halfwatch";

const std::shared_ptr<c10::SafePyObject>* slot() {
  if (thread_ending) return nullptr;
  // Its own interface would take two lookups at every op.
  using Map = std::unordered_map<std::string, std::shared_ptr<c10::SafePyObject>>;
  static_assert(std::is_standard_layout_v<Objects> && sizeof(Objects) == sizeof(Map));
  for (const auto& [name, object] : reinterpret_cast<const Map&>(Objects::get_state())) {
    if (name == kKey) return &object;
  }
  return nullptr;
}

}  // namespace

std::shared_ptr<Frame> top_frame() {
  const auto* const top = slot();
  return top != nullptr ? std::static_pointer_cast<Frame>(*top) : nullptr;
}

void set_top_frame(std::shared_ptr<Frame> frame) {
  if (thread_ending) return;
  // The old frame may own Python objects, whose destructors must not run inside LibTorch's map.
  const std::shared_ptr<Frame> old = top_frame();
  Objects::set(std::string(kKey), std::move(frame));
  // Made after LibTorch's map, and so destroyed before it.
  thread_local const struct End {
    ~End() { thread_ending = true; }
  } end;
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
