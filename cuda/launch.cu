#include <cuda_runtime.h>

#include "kernels.cuh"
#include "launch.h"

namespace halfwatch::detail::cuda {

cudaError_t launch_scan(const View& view, Tally* slot, int multiprocessors, cudaStream_t stream) {
  // Four blocks of 256 threads with four loads in flight ask for 64 KiB per multiprocessor.
  constexpr int kBlocksPerMultiprocessor = 4;
  cudaError_t status = cudaErrorInvalidValue;
  dispatch(view, slot, int64_t{multiprocessors} * kBlocksPerMultiprocessor,
           [&](auto kernel, unsigned blocks, auto... arguments) {
             void* pointers[] = {&arguments...};
             // Unlike <<<>>>, this returns its own status and leaves the program's last error be.
             status = cudaLaunchKernel(kernel, dim3(blocks), dim3(kThreads), pointers, 0, stream);
           });
  return status;
}

}  // namespace halfwatch::detail::cuda
