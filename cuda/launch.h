#pragma once

#include <cuda_runtime_api.h>

#include "core/tally.h"
#include "scan/view.h"

namespace halfwatch::detail::cuda {

/// Merges the view's statistics into `slot`, in device memory, with one launch on `stream`.
cudaError_t launch_scan(const View& view, Tally* slot, int multiprocessors, cudaStream_t stream);

}  // namespace halfwatch::detail::cuda
