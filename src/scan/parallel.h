#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace halfwatch::detail {

/// Calls `fn(begin, end)` for stretches of the parts, on LibTorch's thread pool.
void in_parallel(int64_t parts, c10::function_ref<void(int64_t, int64_t)> fn);

/// OpenMP's pool does not survive a fork, and a child that then needs it hangs. A scan or a replay
/// may start one in a program that had none, so from now on a thread ends its pool before it forks.
void end_pool_at_forks();

}  // namespace halfwatch::detail
