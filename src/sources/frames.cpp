#include "sources/frames.h"

#include <halfwatch/detail/host.h>

#include <algorithm>

#include "core/recycle.h"
#include "naming/host.h"
#include "naming/script_stack.h"
#include "sources/hook.h"

namespace halfwatch::detail {
namespace {

bool is_own(const Frame& frame) { return frame.thread == std::this_thread::get_id(); }

/// The frame with the listeners of all the thread's tasks that do not keep apart.
const Frame* widest(const Frame* top) {
  return top->for_other_tasks ? top->for_other_tasks.get() : top;
}

const Frame* outside_tasks(const Frame* frame) {
  while (frame != nullptr && frame->in_task) frame = is_own(*frame) ? frame->outer.get() : nullptr;
  return frame;
}

std::shared_ptr<const Listeners> with(const std::shared_ptr<const Listeners>& others,
                                      const std::shared_ptr<Listener>& listener) {
  if (!listener) return others;
  Listeners all = others ? *others : Listeners();
  std::erase_if(all, [&](const auto& other) { return other->closed || other == listener; });
  all.insert(listener->innermost ? all.end() : std::ranges::find_if(all, &Listener::innermost),
             listener);
  return std::make_shared<const Listeners>(std::move(all));
}

std::shared_ptr<Frame> inherit(const Frame* outer) {
  auto frame = make_recycled<Frame>();
  if (outer == nullptr) return frame;
  frame->listeners = outer->listeners;
  frame->scope = outer->scope;
  frame->where = outer->where;
  return frame;
}

/// A task that has listeners of its own, or keeps `apart`, is heard by its own alone, and any other
/// by every task's.
std::shared_ptr<Frame> inherit_in_task(const Frame* top, const std::shared_ptr<Listener>& listener,
                                       bool apart) {
  const std::shared_ptr<Frame> own = top != nullptr && top->in_task ? own_task_frame() : nullptr;
  const Frame* base = outside_tasks(top);
  auto frame = inherit(own ? own.get() : base);
  frame->in_task = true;
  frame->apart = apart || (own && own->apart);
  frame->task_listens = listener || apart || (own && own->task_listens);
  frame->outer_in_task = own;
  if (top != base && !(own && own->task_listens))
    frame->listeners = frame->task_listens ? inherit(base)->listeners : widest(top)->listeners;
  if (top != base && (top != own.get() || top->for_other_tasks || (listener && frame->apart))) {
    auto for_others = inherit(base);
    for_others->listeners = with(widest(top)->listeners, frame->apart ? nullptr : listener);
    frame->for_other_tasks = std::move(for_others);
    frame->of_all_tasks = with(top->on_this_thread(), listener);
  }
  host()->set_task_frame(frame);
  return frame;
}

/// Whether the thread is watched, with no ended frame to drop and no hook to switch on again.
bool in_order(const Frame* top) {
  return top != nullptr && !top->ended && any_open(top->on_this_thread()) && hook_enabled();
}

/// A guard of the user's may stay open while its task waits; a module's call cannot.
std::shared_ptr<Frame> enter(const std::shared_ptr<Listener>& listener, bool guard,
                             std::source_location where, bool apart = false) {
  std::shared_ptr<Frame> top = top_frame();
  if (!in_order(top.get())) {
    check_hook();
    drop_ended_frames();
    top = top_frame();
  }
  auto frame = guard && host() != nullptr && host()->in_task()
                   ? inherit_in_task(top.get(), listener, apart)
                   : inherit(current_frame());
  if (listener) frame->listeners = with(frame->listeners, listener);
  if (where.line() != 0) frame->where = where;
  frame->outer = std::move(top);
  set_top_frame(frame);
  if (listener) set_hook_enabled(true);
  return frame;
}

}  // namespace

void drop_ended_frames() {
  std::shared_ptr<Frame> top = top_frame();
  if (top && top->ended && is_own(*top)) {
    while (top && top->ended && is_own(*top)) top = top->outer;
    set_top_frame(top);
  }
  set_hook_enabled(top && any_open(top->on_this_thread()));
}

void check_hook() {
  if (hook_enabled()) return;
  const std::shared_ptr<Frame> top = top_frame();
  if (!top || !any_open(top->on_this_thread())) return;
  for (const auto& listener : *top->on_this_thread()) {
    listener->unobserved("watch",
                         "a guard that began before the watch, such as InferenceMode, ended inside "
                         "it and switched it off");
  }
  set_hook_enabled(true);
}

std::shared_ptr<Frame> enter_listener(const std::shared_ptr<Listener>& listener,
                                      std::source_location where) {
  install_hook();
  note_script_calls();
  return enter(listener, /*guard=*/true, where);
}

void enter_for_good(const std::shared_ptr<Listener>& listener) {
  const std::shared_ptr<Frame> top = top_frame();
  auto frame = inherit(top ? widest(top.get()) : nullptr);
  frame->listeners = with(frame->listeners, listener);
  frame->outer = top;
  set_top_frame(frame);
  set_hook_enabled(true);
}

std::shared_ptr<Frame> hand_over() { return hook_active() ? inherit(current_frame()) : nullptr; }

bool is_open(const Frame& handed) { return handed.listening(); }

bool is_new_here(const Frame& handed) {
  const Frame* const own = current_frame();
  return std::ranges::any_of(*handed.listeners, [&](const auto& listener) {
    return !listener->closed && (own == nullptr || !own->listeners ||
                                 std::ranges::count(*own->listeners, listener) == 0);
  });
}

std::shared_ptr<Frame> take_over(const Frame& handed) {
  auto frame = enter(nullptr, /*guard=*/false, handed.where);
  for (const auto& listener : *handed.listeners) {
    if (!listener->closed) frame->listeners = with(frame->listeners, listener);
  }
  frame->scope = handed.scope;
  if (frame->listening()) set_hook_enabled(true);
  return frame;
}

std::shared_ptr<Frame> enter_scope(std::string_view name, std::source_location where) {
  auto frame = enter(nullptr, /*guard=*/true, where);
  std::string text = text_of(frame->scope);
  text.append(text.empty() || name.empty() ? "" : ".").append(name);
  frame->scope = std::make_shared<Name>(
      Name{.text = std::move(text), .is_scope = true, .module = module_of(frame->scope)});
  return frame;
}

std::shared_ptr<Name> module_name(std::string path) {
  return make_recycled<Name>(Name{.text = std::move(path)});
}

std::shared_ptr<Name> node_name(std::string node, std::string_view op) {
  return std::make_shared<Name>(
      Name{.text = std::move(node), .node_op = std::string(kOnnx).append(op)});
}

std::shared_ptr<Frame> enter_module(std::shared_ptr<Name> name) {
  auto frame = enter(nullptr, /*guard=*/false, {});
  frame->scope = std::move(name);
  return frame;
}

std::shared_ptr<Frame> enter_compiled(Compiled kernel) {
  auto frame = enter(nullptr, /*guard=*/false, {});
  frame->compiled = std::make_unique<Compiled>(std::move(kernel));
  frame->move_to(*frame->compiled->place);
  return frame;
}

std::shared_ptr<Frame> enter_unheard() {
  struct Deaf final : Listener {
    Deaf() { passive = true; }
    void handle(Call& /*call*/, Proceed proceed) override { proceed(); }
  };
  auto frame = enter(nullptr, /*guard=*/false, {});
  if (frame->listening())
    frame->listeners = std::make_shared<const Listeners>(Listeners{std::make_shared<Deaf>()});
  return frame;
}

std::shared_ptr<Frame> enter_apart() { return enter(nullptr, /*guard=*/true, {}, /*apart=*/true); }

void leave(const std::shared_ptr<Frame>& frame) noexcept {
  if (!frame->in_task && frame.get() == current_frame() && is_own(*frame) &&
      in_order(frame->outer.get())) {
    frame->ended = true;
    return set_top_frame(frame->outer);
  }
  check_hook();
  if (frame->ended.exchange(true)) return drop_ended_frames();
  if (frame->in_task && is_own(*frame)) {
    host()->set_task_frame(own_task_frame());
    // In a busy server there is always a later task's frame above it.
    for (auto above = top_frame(); above && is_own(*above); above = above->outer) {
      if (above->outer == frame) above->outer = frame->outer;
    }
  }
  drop_ended_frames();
}

void declare_unobserved(std::string_view name, std::string_view reason) {
  const Frame* frame = current_frame();
  if (frame == nullptr || !frame->listeners) return;
  for (const auto& listener : *frame->listeners) listener->unobserved(name, reason);
}

void declare_warning(const std::string& warning) {
  const Frame* frame = current_frame();
  if (frame == nullptr || !frame->listeners) return;
  for (const auto& listener : *frame->listeners) listener->warn(warning);
}

}  // namespace halfwatch::detail
