#pragma once

// What the rest of the library needs of CUDA. cuda/scanner.cpp or cuda/absent.cpp implements it.

#include <c10/core/Device.h>

#include <memory>

#include "scan/pool.h"

namespace halfwatch::detail::cuda {

inline constexpr const char* kCaptured = "work captured into a CUDA graph";

bool built();
/// Throws Error if the build or the machine has no such device.
void require_device(int index);
/// LibTorch's current stream on the device.
void* current_stream(c10::Device device);
/// Whether that stream is recording a graph, in which case nothing may be launched or waited for.
bool capturing(c10::Device device);
/// Slots on the device, for the caller alone.
std::shared_ptr<Device> acquire(c10::Device device);

}  // namespace halfwatch::detail::cuda
