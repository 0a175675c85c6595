#include "sources/frames.h"

#include <halfwatch/detail/host.h>

#include <algorithm>

#include "core/torch_version.h"
#include "sources/hook.h"

namespace halfwatch::detail {
namespace {

using DebugInfo = c10::ThreadLocalDebugInfo;

std::shared_ptr<Frame> inherit(std::source_location where) {
  drop_ended_frames();
  auto frame = std::make_shared<Frame>();
  if (const Frame* outer = current_frame()) {
    frame->listeners = outer->listeners;
    frame->scope = outer->scope;
    frame->where = outer->where;
  }
  if (where.line() != 0) frame->where = where;
  return frame;
}

std::shared_ptr<Frame> enter(std::shared_ptr<Frame> frame) {
  frame->outer = DebugInfo::current();
  DebugInfo::_push(debug_info_slot(), frame);
  frame->node = DebugInfo::current().get();
  return frame;
}

}  // namespace

void drop_ended_frames() {
  const Frame* frame = current_frame();
  while (frame != nullptr && frame->ended && frame->thread == std::this_thread::get_id() &&
         frame->node == DebugInfo::current().get()) {
    DebugInfo::_forceCurrentDebugInfo(frame->outer);
    frame = current_frame();
  }
  set_hook_enabled(frame != nullptr && frame->listening());
}

std::shared_ptr<Frame> enter_listener(std::shared_ptr<Listener> listener,
                                      std::source_location where) {
  install_hook();
  auto frame = inherit(where);
  Listeners listeners = frame->listeners ? *frame->listeners : Listeners();
  std::erase_if(listeners, [&](const auto& other) { return other->closed || other == listener; });
  const auto at =
      listener->innermost ? listeners.end() : std::ranges::find_if(listeners, &Listener::innermost);
  listeners.insert(at, std::move(listener));
  frame->listeners = std::make_shared<const Listeners>(std::move(listeners));
  set_hook_enabled(true);
  return enter(std::move(frame));
}

std::shared_ptr<Frame> enter_scope(NamePtr scope, std::source_location where) {
  auto frame = inherit(where);
  frame->scope = std::move(scope);
  return enter(std::move(frame));
}

void leave(const std::shared_ptr<Frame>& frame) noexcept {
  frame->ended = true;
  drop_ended_frames();
}

std::shared_ptr<Name> module_name(std::string path) {
  return std::make_shared<Name>(Name{.text = std::move(path)});
}

std::shared_ptr<Frame> enter_module(const std::shared_ptr<Name>& path) { return enter_scope(path); }

void declare_unobserved(std::string_view name, std::string_view reason) {
  const Frame* frame = current_frame();
  if (frame == nullptr || !frame->listeners) return;
  for (const auto& listener : *frame->listeners) listener->unobserved(name, reason);
}

}  // namespace halfwatch::detail
