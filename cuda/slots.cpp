#include "slots.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <string>
#include <vector>

#include "launch.h"

namespace halfwatch::detail::cuda {
namespace {

constexpr int kBatches = 64;
constexpr int kBatchSize = 32;
constexpr size_t kBatchBytes = kBatchSize * sizeof(Tally);

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) return;
  throw Error(std::string(call) + " failed: " + cudaGetErrorString(status));
}

#define HALFWATCH_CUDA(function, ...) check(function(__VA_ARGS__), #function)

/// Selects a device, and keeps this thread's calls from invalidating any thread's graph capture.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    HALFWATCH_CUDA(cudaGetDevice, &previous_);
    if (previous_ != device_) HALFWATCH_CUDA(cudaSetDevice, device_);
    HALFWATCH_CUDA(cudaThreadExchangeStreamCaptureMode, &mode_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  // These fail only if the context is lost, which the next checked call reports.
  ~OnDevice() {
    static_cast<void>(cudaThreadExchangeStreamCaptureMode(&mode_));
    if (previous_ != device_) static_cast<void>(cudaSetDevice(previous_));
  }

 private:
  int device_;
  int previous_ = 0;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

bool capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  HALFWATCH_CUDA(cudaStreamIsCapturing, stream, &status);
  return status != cudaStreamCaptureStatusNone;
}

/// Kernels merge into device memory on the ops' own streams. A private stream waits for those,
/// copies a whole batch to pinned memory and clears it, so the ops' streams never wait.
class Slots final : public Device {
 public:
  explicit Slots(int device) : Device(kBatches, kBatchSize), device_(device) {
    const OnDevice on(device_);
    HALFWATCH_CUDA(cudaDeviceGetAttribute, &multiprocessors_, cudaDevAttrMultiProcessorCount,
                   device_);
    HALFWATCH_CUDA(cudaMalloc, reinterpret_cast<void**>(&on_device_), kBatches * kBatchBytes);
    HALFWATCH_CUDA(cudaMallocHost, reinterpret_cast<void**>(&on_host_), kBatches * kBatchBytes);
    HALFWATCH_CUDA(cudaStreamCreateWithFlags, &copier_, cudaStreamNonBlocking);
    HALFWATCH_CUDA(cudaEventCreateWithFlags, &scanned_, cudaEventDisableTiming);
    for (cudaEvent_t& event : copied_) {
      HALFWATCH_CUDA(cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
    }
    HALFWATCH_CUDA(cudaMemsetAsync, on_device_, 0, kBatches * kBatchBytes, copier_);
    HALFWATCH_CUDA(cudaStreamSynchronize, copier_);
  }

  void launch(const View& view, void* stream, int batch, int slot) override {
    const OnDevice on(device_);
    auto* const target = static_cast<cudaStream_t>(stream);
    if (capturing(target)) throw Error("work captured into a CUDA graph");
    if (slot == 0) ++in_use_;
    HALFWATCH_CUDA(launch_scan, view, of(on_device_, batch) + slot, multiprocessors_, target);
    if (std::ranges::find(streams_, target) == streams_.end()) streams_.push_back(target);
  }

  void seal(int batch) override {
    const OnDevice on(device_);
    // An event recorded on a capturing stream would become part of the graph.
    if (std::ranges::any_of(streams_, capturing)) {
      throw Error("a stream began capturing a CUDA graph before its scans were collected");
    }
    for (cudaStream_t stream : streams_) {
      HALFWATCH_CUDA(cudaEventRecord, scanned_, stream);
      HALFWATCH_CUDA(cudaStreamWaitEvent, copier_, scanned_, 0);
    }
    streams_.clear();
    HALFWATCH_CUDA(cudaMemcpyAsync, of(on_host_, batch), of(on_device_, batch), kBatchBytes,
                   cudaMemcpyDeviceToHost, copier_);
    HALFWATCH_CUDA(cudaMemsetAsync, of(on_device_, batch), 0, kBatchBytes, copier_);
    HALFWATCH_CUDA(cudaEventRecord, copied_.at(batch), copier_);
  }

  bool arrived(int batch) override {
    const OnDevice on(device_);
    const cudaError_t status = cudaEventQuery(copied_.at(batch));
    if (status == cudaErrorNotReady) return false;
    check(status, "cudaEventQuery");
    return true;
  }

  std::span<const Tally> read(int batch) override {
    const OnDevice on(device_);
    HALFWATCH_CUDA(cudaEventSynchronize, copied_.at(batch));
    --in_use_;
    return {of(on_host_, batch), kBatchSize};
  }

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] bool idle() const { return in_use_ == 0; }

 private:
  static Tally* of(Tally* slots, int batch) { return slots + ptrdiff_t{batch} * kBatchSize; }

  int device_;
  int multiprocessors_ = 0;
  int in_use_ = 0;  // batches
  Tally* on_device_ = nullptr;
  Tally* on_host_ = nullptr;
  cudaStream_t copier_ = nullptr;
  cudaEvent_t scanned_ = nullptr;
  std::array<cudaEvent_t, kBatches> copied_{};
  std::vector<cudaStream_t> streams_;  // those with a scan in the batch being filled
};

// CUDA memory is never freed: cudaFree would synchronise the device, and at exit the runtime may be
// gone. Slots that a failure left in use are abandoned, since a kernel may still write to them.
struct Cache {
  std::mutex mutex;
  std::vector<std::unique_ptr<Slots>> idle;
};

Cache& cache() {
  static auto* const instance = new Cache;
  return *instance;
}

void release(Slots* released) {
  std::unique_ptr<Slots> slots(released);
  const std::scoped_lock lock(cache().mutex);
  if (slots->idle()) cache().idle.push_back(std::move(slots));
}

}  // namespace

std::shared_ptr<Device> acquire_slots(int device) {
  std::unique_ptr<Slots> slots;
  {
    const std::scoped_lock lock(cache().mutex);
    auto& idle = cache().idle;
    const auto found = std::ranges::find(idle, device, &Slots::device);
    if (found != idle.end()) {
      slots = std::move(*found);
      idle.erase(found);
    }
  }
  if (!slots) slots = std::make_unique<Slots>(device);
  return {slots.release(), release};
}

bool is_capturing(int device, void* stream) {
  const OnDevice on(device);
  return capturing(static_cast<cudaStream_t>(stream));
}

void check_device(int device) {
  int count = 0;
  HALFWATCH_CUDA(cudaGetDeviceCount, &count);
  if (device >= count) throw Error("there is no CUDA device " + std::to_string(device));
}

}  // namespace halfwatch::detail::cuda
