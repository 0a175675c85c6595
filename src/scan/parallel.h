#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace halfwatch::detail {

/// Calls `fn(begin, end)` for stretches of the parts, on LibTorch's thread pool.
void in_parallel(int64_t parts, c10::function_ref<void(int64_t, int64_t)> fn);

}  // namespace halfwatch::detail
