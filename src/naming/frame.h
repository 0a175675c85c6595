#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <source_location>
#include <thread>
#include <vector>

#include "core/call.h"
#include "core/name.h"
#include "core/torch_version.h"

namespace halfwatch::detail {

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

  [[nodiscard]] bool listening() const {
    return listeners && std::ranges::any_of(*listeners, [](const auto& listener) {
             return !listener->closed.load(std::memory_order_relaxed);
           });
  }
};

inline const Frame* current_frame() {
  return static_cast<const Frame*>(c10::ThreadLocalDebugInfo::get(debug_info_slot()));
}

}  // namespace halfwatch::detail
