#pragma once

#include <halfwatch/detail/host.h>

#include <mutex>

namespace halfwatch::detail {

/// Null in a C++ program.
const Host* host();

/// The tensor itself, unless it is distributed: then this process's part.
at::Tensor local_part(const at::Tensor& tensor);

/// Locks a mutex whose holder may need the host language's global lock.
std::unique_lock<std::mutex> lock_politely(std::mutex& mutex);

}  // namespace halfwatch::detail
