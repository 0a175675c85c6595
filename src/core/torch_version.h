#pragma once

// What differs between LibTorch versions.

#include <c10/util/ThreadLocalDebugInfo.h>

namespace halfwatch::detail {

/// Our slot in LibTorch's thread-local debug info.
c10::DebugInfoKind debug_info_slot();

/// Throws Error if the loaded LibTorch is known to be another version than the one built for.
void check_torch_version();

}  // namespace halfwatch::detail
