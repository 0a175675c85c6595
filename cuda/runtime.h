#pragma once

// Calling the CUDA runtime without disturbing the program's use of it.

#include <c10/core/DeviceGuard.h>
#include <cuda_runtime_api.h>
#include <halfwatch/error.h>

#include <string>

namespace halfwatch::detail::cuda {

inline void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  throw Error(std::string(call) + " failed: " + cudaGetErrorString(status));
}

#define HALFWATCH_CUDA(function, ...) check(function(__VA_ARGS__), #function)

/// Selects a device, and keeps this thread's calls from invalidating any thread's graph capture.
class OnDevice {
 public:
  explicit OnDevice(c10::DeviceIndex device) : guard_(c10::Device(c10::kCUDA, device)) {
    HALFWATCH_CUDA(cudaThreadExchangeStreamCaptureMode, &mode_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  // It fails only if the context is lost, which the next checked call reports.
  ~OnDevice() { static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_)); }

 private:
  // To go back with cudaSetDevice would make a context on device 0, where every thread starts.
  // LibTorch's guard goes back only to a device that has one.
  c10::DeviceGuard guard_;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  const cudaError_t status = cudaStreamIsCapturing(stream, &capture);
  // Work on the default stream would join the graph that a blocking stream captures.
  if (status == cudaErrorStreamCaptureImplicit) return true;
  check(status, "cudaStreamIsCapturing");
  return capture != cudaStreamCaptureStatusNone;
}

}  // namespace halfwatch::detail::cuda
