#pragma once

#include <mutex>
#include <string>

namespace halfwatch::detail {

struct Frame;

/// "file:line" of the op that this thread is running: from TorchScript, else from the host
/// language, else from the innermost Scope or Watch.
std::string locate(const Frame& frame);

/// Locks a mutex whose holder may need the host language's global lock.
std::unique_lock<std::mutex> lock_politely(std::mutex& mutex);

}  // namespace halfwatch::detail
