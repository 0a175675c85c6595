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
void* current_stream(c10::Device /*device*/) { refuse(); }
bool capturing(c10::Device /*device*/) { return false; }
std::shared_ptr<Device> acquire(c10::Device /*device*/) { refuse(); }

}  // namespace halfwatch::detail::cuda
