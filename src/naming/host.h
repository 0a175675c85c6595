#pragma once

#include <halfwatch/detail/host.h>

#include <mutex>

namespace halfwatch::detail {

/// Null in a C++ program.
const Host* host();

/// The tensor itself, or those in which a wrapper subclass keeps its values.
Tensors plain_parts(const at::Tensor& tensor);

/// Locks a mutex whose holder may need the host language's global lock.
std::unique_lock<std::mutex> lock_politely(std::mutex& mutex);

}  // namespace halfwatch::detail
