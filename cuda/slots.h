#pragma once

#include <memory>

#include "scan/pool.h"

namespace halfwatch::detail::cuda {

/// Slots on a CUDA device, for the caller alone. They go back to a cache when released, so that
/// only a process's first watches allocate.
std::shared_ptr<Device> acquire_slots(int device);

bool is_capturing(int device, void* stream);

/// Throws Error if there is no driver or no such device.
void check_device(int device);

}  // namespace halfwatch::detail::cuda
