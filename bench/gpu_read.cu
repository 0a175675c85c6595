#include <cuda_runtime.h>

#include <stdexcept>

#include "read.h"

namespace bench {
namespace {

__device__ unsigned sink;

__global__ void read_kernel(const uint4* __restrict__ data, size_t count) {
  unsigned bits = 0;
#pragma unroll 4
  for (size_t i = size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count;
       i += size_t{gridDim.x} * blockDim.x) {
    const uint4 packet = data[i];
    bits ^= packet.x ^ packet.y ^ packet.z ^ packet.w;
  }
  if (bits == 0x12345678U) sink = bits;  // keeps the loads from being optimised away
}

}  // namespace

void read_all_on_gpu(const void* data, size_t bytes) {
  int multiprocessors = 0;
  cudaError_t status = cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0);
  if (status == cudaSuccess) {
    read_kernel<<<multiprocessors * 8, 256>>>(static_cast<const uint4*>(data),
                                              bytes / sizeof(uint4));
    status = cudaGetLastError();
  }
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace bench
