#pragma once

// In place of LibTorch's header of this name.

#include <c10/core/StreamGuard.h>
#include <c10/cuda/CUDAStream.h>

namespace c10::cuda {

using CUDAStreamGuard = StreamGuard;

}  // namespace c10::cuda
