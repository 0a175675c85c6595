// A back end for a device that is not CUDA. Its memory is the host's, so the CPU's scan does for a
// kernel, and it has no streams.

#include "scan/backend.h"

namespace halfwatch::detail::backend {

constexpr c10::DeviceType kType = c10::kPrivateUse1;
constexpr c10::DispatchKeySet kKeys({c10::DispatchKey::PrivateUse1,
                                     c10::DispatchKey::AutogradPrivateUse1,
                                     c10::DispatchKey::AutocastPrivateUse1});

const char* why_not(c10::DeviceType type) {
  return type == kType ? nullptr : "a device other than CPU and PrivateUse1";
}

void require_device(int index) {
  if (index != 0) throw Error("there is only device 0");
}

Stream stream_on(c10::Device /*device*/, std::optional<void*> /*given*/) { return {}; }
bool capturing(c10::Device /*device*/, std::optional<void*> /*given*/) { return false; }
void on_stream(c10::Device /*device*/, void* /*stream*/, c10::function_ref<void()> fn) { fn(); }

std::shared_ptr<Device> acquire(c10::Device /*device*/) {
  return make_delaying_device(/*batches=*/2, /*batch_size=*/4);
}

}  // namespace halfwatch::detail::backend
