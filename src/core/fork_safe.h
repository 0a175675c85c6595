#pragma once

#include <pthread.h>

#include <mutex>

namespace halfwatch::detail {

/// One mutex for each `Tag`, which no other thread holds at a fork. A holder must not need Python's
/// lock, and may take only those such mutexes that were first used before this one.
template <class Tag>
std::mutex& fork_safe_mutex() {
  static constinit std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

}  // namespace halfwatch::detail
