#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDAStream.h>

namespace emulated {

/// Throws c10::Error as LibTorch does.
void check(cudaError_t status);

c10::Allocator& device_allocator();

}  // namespace emulated
