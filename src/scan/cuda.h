#pragma once

// What the rest of the library needs of CUDA. cuda/scanner.cpp or cuda/absent.cpp implements it.

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>

#include "scan/pool.h"

namespace halfwatch::detail::cuda {

inline constexpr const char* kCaptured = "work captured into a CUDA graph";

bool built();
/// Throws Error if the build or the machine has no such device.
void require_device(int index);
/// The `given` cudaStream_t, or else LibTorch's current stream on the device.
Stream stream_on(c10::Device device, std::optional<void*> given = {});
/// Whether that stream is recording a graph, in which case nothing may be launched or waited for.
/// False once the device has failed.
bool capturing(c10::Device device, std::optional<void*> given = {});
/// Calls `fn` with `stream` as LibTorch's current one, even if the device has failed. What `fn`
/// waits for does not disturb a graph that another thread captures.
void on_stream(c10::Device device, void* stream, c10::function_ref<void()> fn);
/// Slots on the device, for the caller alone.
std::shared_ptr<Device> acquire(c10::Device device);

}  // namespace halfwatch::detail::cuda
