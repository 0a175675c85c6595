// The CUDA back end of a build without CUDA.

#include "scan/cuda.h"

namespace halfwatch::detail::cuda {
namespace {

[[noreturn]] void refuse() {
  throw Error("halfwatch was built without CUDA: build it again with nvcc on the PATH");
}

}  // namespace

bool built() { return false; }
void require_device(int /*index*/) { refuse(); }
Stream stream_on(c10::Device /*device*/, std::optional<void*> /*given*/) { refuse(); }
bool capturing(c10::Device /*device*/, std::optional<void*> /*given*/) { return false; }
void on_stream(c10::Device /*device*/, void* /*stream*/, c10::function_ref<void()> fn) { fn(); }
std::shared_ptr<Device> acquire(c10::Device /*device*/) { refuse(); }

}  // namespace halfwatch::detail::cuda
