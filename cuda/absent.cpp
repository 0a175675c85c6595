// The CUDA back end of a build without CUDA.

#include "scan/backend.h"

namespace halfwatch::detail::backend {
namespace {

[[noreturn]] void refuse() {
  throw Error("halfwatch was built without CUDA: build it again with nvcc on the PATH");
}

}  // namespace

constexpr c10::DeviceType kType = c10::kCUDA;
constexpr c10::DispatchKeySet kKeys({c10::DispatchKey::CUDA, c10::DispatchKey::AutogradCUDA,
                                     c10::DispatchKey::AutocastCUDA});

const char* why_not(c10::DeviceType type) {
  return type == kType ? "a CUDA tensor, in a build without CUDA"
                       : "a device other than CPU and CUDA";
}

void require_device(int /*index*/) { refuse(); }
Stream stream_on(c10::Device /*device*/, std::optional<void*> /*given*/) { refuse(); }
bool capturing(c10::Device /*device*/, std::optional<void*> /*given*/) { return false; }
void on_stream(c10::Device /*device*/, void* /*stream*/, c10::function_ref<void()> fn) { fn(); }
std::shared_ptr<Device> acquire(c10::Device /*device*/) { refuse(); }

}  // namespace halfwatch::detail::backend
