#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "scan/pool.h"

namespace halfwatch::detail::cuda {

/// Slots on a CUDA device, for the caller alone. They go back to a cache when released, so that
/// only a process's first watches allocate.
std::shared_ptr<Device> acquire_slots(c10::DeviceIndex device);

}  // namespace halfwatch::detail::cuda
