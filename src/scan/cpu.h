#pragma once

#include "core/tally.h"
#include "scan/view.h"

namespace halfwatch::detail {

/// Tallies host memory, on LibTorch's thread pool if there is much of it.
Tally scan_cpu(const View& view);

/// The same for contiguous elements.
Stats scan_memory(const void* data, int64_t count, Format format);

}  // namespace halfwatch::detail
