#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <atomic>
#include <memory>
#include <source_location>
#include <thread>
#include <vector>

#include "hook/name.h"

namespace halfwatch::detail {

class Listener;
using Listeners = std::vector<std::shared_ptr<Listener>>;

/// A thread's listeners and scope. Frames live in LibTorch's thread-local debug info, which it
/// carries into autograd, at::launch and fork threads, so they do not change once entered.
struct Frame final : c10::DebugInfoBase {
  std::shared_ptr<const Listeners> listeners;  // outermost first; may be null
  NamePtr scope;
  std::source_location where;

  // Only for leaving.
  std::shared_ptr<c10::ThreadLocalDebugInfo> outer;
  const c10::ThreadLocalDebugInfo* node = nullptr;
  std::thread::id thread = std::this_thread::get_id();  // workers keep the frames they inherit
  std::atomic<bool> ended{false};

  [[nodiscard]] bool listening() const;
};

const Frame* current_frame();

std::shared_ptr<Frame> enter_listener(std::shared_ptr<Listener> listener,
                                      std::source_location where = {});
std::shared_ptr<Frame> enter_scope(NamePtr scope, std::source_location where = {});

/// Frames that end out of order, or on another thread, stay on their own thread until it next gets
/// here: at its next op, or the next frame that it enters or leaves.
void drop_ended_frames();

}  // namespace halfwatch::detail
