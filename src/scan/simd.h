#pragma once

#include <cstddef>

#include "core/tally.h"

namespace halfwatch::detail {

/// Adds `count` contiguous elements to `tally`, with the best instruction set that the CPU has.
void scan_run(const void* data, size_t count, Format format, Tally& tally);

}  // namespace halfwatch::detail
