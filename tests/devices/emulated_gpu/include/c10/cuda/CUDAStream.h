#pragma once

// In place of LibTorch's header of this name. See ../../../torch_device.cpp.

#include <c10/core/Stream.h>
#include <cuda_runtime_api.h>

namespace c10::cuda {

class CUDAStream {
 public:
  explicit CUDAStream(Stream stream) : stream_(stream) {}

  operator Stream() const { return stream_; }
  operator cudaStream_t() const { return stream(); }
  [[nodiscard]] cudaStream_t stream() const;
  [[nodiscard]] StreamId id() const { return stream_.id(); }
  [[nodiscard]] bool query() const { return stream_.query(); }
  void synchronize() const { stream_.synchronize(); }

 private:
  Stream stream_;
};

DeviceIndex device_count();
CUDAStream getStreamFromPool(bool high_priority = false, DeviceIndex device = -1);
CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex device);
CUDAStream getCurrentCUDAStream(DeviceIndex device = -1);
void setCurrentCUDAStream(CUDAStream stream);

}  // namespace c10::cuda
