#pragma once

// What the library needs of the one kind of device that it scans besides the CPU. cuda/ implements
// it, and tests/devices/other_device does so for a device that is not CUDA.

#include <c10/core/Device.h>
#include <c10/core/DispatchKeySet.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <optional>

#include "scan/pool.h"

namespace halfwatch::detail::backend {

inline constexpr const char* kCaptured = "work captured into a CUDA graph";

extern const c10::DeviceType kType;
/// The keys that an ordinary tensor on such a device has, and one on the CPU has not.
extern const c10::DispatchKeySet kKeys;

/// Why a tensor on that kind of device cannot be scanned, or null if it can.
const char* why_not(c10::DeviceType type);
/// Throws Error if the build or the machine has no such device.
void require_device(int index);
/// The `given` stream, or else LibTorch's current one on the device.
Stream stream_on(c10::Device device, std::optional<void*> given = {});
/// Whether that stream is recording a graph, in which case nothing may be launched or waited for.
/// False once the device has failed.
bool capturing(c10::Device device, std::optional<void*> given = {});
/// Calls `fn` with `stream` as LibTorch's current one, even if the device has failed. What `fn`
/// waits for does not disturb a graph that another thread captures.
void on_stream(c10::Device device, void* stream, c10::function_ref<void()> fn);
/// Slots on the device, for the caller alone.
std::shared_ptr<Device> acquire(c10::Device device);

}  // namespace halfwatch::detail::backend
