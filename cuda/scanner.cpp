// Joins the slots to LibTorch's streams.

#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>

#include "runtime.h"
#include "scan/backend.h"
#include "slots.h"

namespace halfwatch::detail::backend {

using namespace cuda;

constexpr c10::DeviceType kType = c10::kCUDA;
constexpr c10::DispatchKeySet kKeys({c10::DispatchKey::CUDA, c10::DispatchKey::AutogradCUDA,
                                     c10::DispatchKey::AutocastCUDA});

const char* why_not(c10::DeviceType type) {
  return type == kType ? nullptr : "a device other than CPU and CUDA";
}

void require_device(int index) {
  int count = 0;
  HALFWATCH_CUDA(cudaGetDeviceCount, &count);
  if (index >= count) throw Error("there is no CUDA device " + std::to_string(index));
}

Stream stream_on(c10::Device device, std::optional<void*> given) {
  const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(device.index());
  void* const handle = given.value_or(current.stream());
  // LibTorch never destroys its own streams. The id of any other is its handle.
  const bool external = current.id() == reinterpret_cast<c10::StreamId>(current.stream());
  return {handle, handle != nullptr && (handle != current.stream() || external)};
}

bool capturing(c10::Device device, std::optional<void*> given) {
  try {
    const OnDevice on(device.index());
    return is_capturing(static_cast<cudaStream_t>(stream_on(device, given).handle));
  } catch (const std::exception&) {  // the next call that needs the device reports it
    return false;
  }
}

void on_stream(c10::Device device, void* stream, c10::function_ref<void()> fn) {
  const c10::cuda::CUDAStream previous = c10::cuda::getCurrentCUDAStream(device.index());
  c10::cuda::setCurrentCUDAStream(
      c10::cuda::getStreamFromExternal(static_cast<cudaStream_t>(stream), device.index()));
  const auto restore = c10::make_scope_exit([&] { c10::cuda::setCurrentCUDAStream(previous); });
  std::optional<OnDevice> on;
  try {
    on.emplace(device.index());
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): `fn` may not need the device
  }
  fn();
}

std::shared_ptr<Device> acquire(c10::Device device) { return acquire_slots(device.index()); }

}  // namespace halfwatch::detail::backend
