#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <source_location>
#include <thread>
#include <vector>

#include "core/formula.h"
#include "core/name.h"
#include "naming/call.h"
#include "torch_private/thread_state.h"

namespace halfwatch::detail {

using Listeners = std::vector<std::shared_ptr<Listener>>;

[[gnu::flatten]] inline bool any_open(const std::shared_ptr<const Listeners>& listeners) {
  return listeners && std::ranges::any_of(*listeners, [](const auto& listener) {
           return !listener->closed.load(std::memory_order_relaxed);
         });
}

/// The kernel of a compiled model that is running.
struct Compiled {
  const Place* place = nullptr;
  NamePtr caller{};  // the scope from which the model was called
  std::optional<void*> stream{};
  c10::SmallVector<std::pair<const c10::StorageImpl*, const std::string*>, 2> weights{};
};

/// A thread's listeners and scope, which do not change once it is entered.
struct Frame final : Carried {
  std::shared_ptr<const Listeners> listeners;  // outermost first; may be null
  NamePtr scope;
  std::source_location where;
  std::unique_ptr<Compiled> compiled;

  // An asyncio task keeps its frames open while the thread runs other tasks.
  bool in_task = false;
  bool task_listens = false;  // the task has a watch or a plan of its own
  bool apart = false;         // it shares no listener with other tasks, either way
  std::weak_ptr<Frame> outer_in_task;
  /// Set while the frames of several tasks are open: the one for a task that has none.
  std::shared_ptr<const Frame> for_other_tasks;
  std::shared_ptr<const Listeners> of_all_tasks;  // set with it

  // Only for leaving, on its own thread.
  std::shared_ptr<Frame> outer;
  std::thread::id thread = std::this_thread::get_id();  // workers keep the frames they inherit
  std::atomic<bool> ended{false};

  /// Of a compiled kernel's frame, which no other thread has.
  void move_to(const Place& place) {
    compiled->place = &place;
    scope = below(compiled->caller, place.module);
  }

  [[nodiscard]] bool listening() const { return any_open(listeners); }
  /// Of the top frame.
  [[nodiscard]] const std::shared_ptr<const Listeners>& on_this_thread() const {
    return for_other_tasks ? of_all_tasks : listeners;
  }
};

/// The frame that was entered last on this thread, or null.
std::shared_ptr<Frame> top_frame();
void set_top_frame(std::shared_ptr<Frame> frame);

/// The frame of the code that is running, or null.
const Frame* current_frame();
/// The same for the length of an op, in which a finalizer may end the frame.
std::shared_ptr<const Frame> hold_current_frame();

/// The innermost open frame of the asyncio task that is running, or null.
std::shared_ptr<Frame> own_task_frame();

}  // namespace halfwatch::detail
