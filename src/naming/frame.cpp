#include "naming/frame.h"

#include "naming/host.h"

namespace halfwatch::detail {

namespace {

constinit thread_local uint64_t ops_held = 0;

}  // namespace

std::shared_ptr<Frame> top_frame() {
  const auto* const top = carried();
  return top != nullptr ? std::static_pointer_cast<Frame>(*top) : nullptr;
}

void set_top_frame(std::shared_ptr<Frame> frame) { carry(std::move(frame)); }

const Frame* current_frame() {
  const auto* const held = carried();
  const auto* const top = held != nullptr ? static_cast<const Frame*>(held->get()) : nullptr;
  if (top == nullptr || !top->for_other_tasks) return top;
  const std::shared_ptr<Frame> own = own_task_frame();
  return own ? own.get() : top->for_other_tasks.get();
}

uint64_t ops_on_this_thread() { return ops_held; }

std::shared_ptr<const Frame> hold_current_frame() {
  ++ops_held;
  std::shared_ptr<const Frame> top = top_frame();
  if (!top || !top->for_other_tasks) return top;
  const std::shared_ptr<const Frame> own = own_task_frame();
  return own ? own : top->for_other_tasks;
}

std::shared_ptr<Frame> own_task_frame() {
  std::shared_ptr<Frame> frame = host() != nullptr ? host()->task_frame() : nullptr;
  while (frame && frame->ended) frame = frame->outer_in_task.lock();
  return frame && frame->thread == std::this_thread::get_id() ? frame : nullptr;
}

}  // namespace halfwatch::detail
