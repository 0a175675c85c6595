// Joins the slots, which know nothing of LibTorch, to LibTorch's streams.

#include <c10/cuda/CUDAStream.h>

#include "scan/cuda.h"
#include "slots.h"

namespace halfwatch::detail::cuda {

bool built() { return true; }

void require_device(int index) { check_device(index); }

void* current_stream(c10::Device device) {
  return c10::cuda::getCurrentCUDAStream(device.index()).stream();
}

bool capturing(c10::Device device) { return is_capturing(device.index(), current_stream(device)); }

std::shared_ptr<Device> acquire(c10::Device device) { return acquire_slots(device.index()); }

}  // namespace halfwatch::detail::cuda
