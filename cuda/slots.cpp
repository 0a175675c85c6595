#include "slots.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <vector>

#include "launch.h"
#include "runtime.h"
#include "scan/backend.h"

namespace halfwatch::detail::cuda {
namespace {

constexpr int kBatches = 64;
constexpr int kBatchSize = 32;
constexpr size_t kBatchBytes = kBatchSize * sizeof(Tally);

/// Kernels merge into device memory on the ops' own streams. A private stream waits for those,
/// copies a whole batch to pinned memory and clears it, so the ops' streams never wait.
class Slots final : public Device {
 public:
  explicit Slots(c10::DeviceIndex device) : Device(kBatches, kBatchSize), device_(device) {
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

  void launch(const View& view, Stream stream, int batch, int slot) override {
    if (failure_) std::rethrow_exception(failure_);
    const OnDevice on(device_);
    auto* const target = static_cast<cudaStream_t>(stream.handle);
    if (is_capturing(target)) throw Error(backend::kCaptured);
    if (view.count > 0)
      HALFWATCH_CUDA(launch_scan, view, of(on_device_, batch) + slot, multiprocessors_, target);
    if (slot == 0) ++in_use_;
    if (stream.borrowed) {
      or_give_up([&] { wait_for(target); });
    } else if (std::ranges::find(streams_, target) == streams_.end()) {
      streams_.push_back(target);
    }
  }

  void seal(int batch) override {
    if (failure_) std::rethrow_exception(failure_);
    const OnDevice on(device_);
    // An event recorded on a capturing stream would become part of the graph.
    if (std::ranges::any_of(streams_, is_capturing)) {
      throw Error("a stream began capturing a CUDA graph before its scans were collected");
    }
    std::memset(of(on_host_, batch), 0xff, kBatchBytes);
    or_give_up([&] {
      for (cudaStream_t stream : streams_) wait_for(stream);
      streams_.clear();
      HALFWATCH_CUDA(cudaMemcpyAsync, of(on_host_, batch), of(on_device_, batch), kBatchBytes,
                     cudaMemcpyDeviceToHost, copier_);
      HALFWATCH_CUDA(cudaMemsetAsync, of(on_device_, batch), 0, kBatchBytes, copier_);
      HALFWATCH_CUDA(cudaEventRecord, copied_.at(batch), copier_);
    });
  }

  bool arrived(int batch) override {
    const OnDevice on(device_);
    const cudaError_t status = cudaEventQuery(copied_.at(batch));
    if (status == cudaErrorNotReady) return false;
    check(status, "cudaEventQuery");
    return true;
  }

  std::span<const Tally> read(int batch) override {
    const std::span<const Tally> tallies(of(on_host_, batch), kBatchSize);
    try {
      const OnDevice on(device_);
      HALFWATCH_CUDA(cudaEventSynchronize, copied_.at(batch));
      --in_use_;
    } catch (const std::exception&) {
      // After a device-side assert every call fails, but pinned memory keeps what it was sent.
      if (!std::ranges::all_of(tallies, was_copied)) throw;
    }
    return tallies;
  }

  void* own_stream() override { return copier_; }

  void join(void* stream) override {
    const OnDevice on(device_);
    wait_for(static_cast<cudaStream_t>(stream));
  }

  [[nodiscard]] c10::DeviceIndex device() const { return device_; }
  [[nodiscard]] bool idle() const { return in_use_ == 0; }

 private:
  static Tally* of(Tally* slots, int batch) { return slots + ptrdiff_t{batch} * kBatchSize; }

  /// seal() sets every bit, as no field of a real tally has them.
  static bool was_copied(const Tally& tally) {
    using Fields = std::array<uint64_t, sizeof(Tally) / sizeof(uint64_t)>;
    return std::ranges::count(std::bit_cast<Fields>(tally), ~uint64_t{0}) == 0;
  }

  void wait_for(cudaStream_t stream) {
    HALFWATCH_CUDA(cudaEventRecord, scanned_, stream);
    HALFWATCH_CUDA(cudaStreamWaitEvent, copier_, scanned_, 0);
  }

  /// For calls that leave a batch half done if they fail: to try again could give wrong tallies.
  void or_give_up(c10::function_ref<void()> calls) {
    try {
      calls();
    } catch (const std::exception&) {
      failure_ = std::current_exception();
      throw;
    }
  }

  c10::DeviceIndex device_;
  int multiprocessors_ = 0;
  int in_use_ = 0;  // batches
  Tally* on_device_ = nullptr;
  Tally* on_host_ = nullptr;
  cudaStream_t copier_ = nullptr;
  cudaEvent_t scanned_ = nullptr;
  std::array<cudaEvent_t, kBatches> copied_{};
  std::vector<cudaStream_t> streams_;  // those with a scan in the batch being filled
  std::exception_ptr failure_;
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

std::shared_ptr<Device> acquire_slots(c10::DeviceIndex device) {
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

}  // namespace halfwatch::detail::cuda
