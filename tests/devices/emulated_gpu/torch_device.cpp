// What libc10_cuda and libtorch_cuda tell LibTorch about devices, streams and memory.

#include "torch_device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>

#include <array>
#include <mutex>

#include "machine.h"

namespace emulated {
namespace {

constexpr int kPooledStreams = 8;

/// The device that a guard has gone back to, if that has no context and so was not selected.
thread_local int unselected_device = -1;
thread_local std::array<c10::StreamId, kDevices> current_streams{};

c10::DeviceIndex index_or_current(c10::DeviceIndex index = -1) {
  int device = index >= 0 ? index : unselected_device;
  if (device < 0) check(cudaGetDevice(&device));
  return static_cast<c10::DeviceIndex>(device);
}

c10::cuda::CUDAStream with_id(c10::DeviceIndex device, c10::StreamId id) {
  return c10::cuda::CUDAStream(
      c10::Stream(c10::Stream::UNSAFE, {c10::kCUDA, index_or_current(device)}, id));
}

cudaStream_t handle_of(const c10::Stream& stream) { return c10::cuda::CUDAStream(stream); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {c10::kCUDA, index_or_current()}; }
  void setDevice(c10::Device device) const override {
    check(cudaSetDevice(device.index()));
    unselected_device = -1;
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device old = getDevice();
    setDevice(device);
    return old;
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (has_context(device.index())) return setDevice(device);
    unselected_device = int{device.index()};
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::cuda::getCurrentCUDAStream(device.index());
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return with_id(device.index(), 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return with_id(stream.device_index(),
                   std::exchange(current_streams.at(stream.device_index()), stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    const c10::DeviceGuard on(stream.device());
    return cudaStreamQuery(handle_of(stream)) == cudaSuccess;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    const c10::DeviceGuard on(stream.device());
    check(cudaStreamSynchronize(handle_of(stream)));
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    const c10::DeviceGuard on(stream.device());
    auto* const made = reinterpret_cast<cudaEvent_t*>(event);
    if (*made == nullptr) check(cudaEventCreateWithFlags(made, cudaEventDisableTiming));
    check(cudaEventRecord(*made, handle_of(stream)));
  }
  void block(void* event, const c10::Stream& stream) const override {
    const c10::DeviceGuard on(stream.device());
    check(cudaStreamWaitEvent(handle_of(stream), static_cast<cudaEvent_t>(event), 0));
  }
  bool queryEvent(void* event) const override {
    return cudaEventQuery(static_cast<cudaEvent_t>(event)) == cudaSuccess;
  }
};

/// Like the caching allocator, it takes memory back without a wait, for the stream that it was for.
struct DeviceAllocator final : c10::Allocator {
  struct Block {
    void* memory;
    c10::cuda::CUDAStream stream;
  };

  c10::DataPtr allocate(size_t bytes) override {
    const c10::Device device(c10::kCUDA, index_or_current());
    if (bytes == 0) return {nullptr, device};
    auto* const block =
        new Block{emulated::allocate(device.index(), bytes), c10::cuda::getCurrentCUDAStream()};
    const auto release = [](void* context) {
      const std::unique_ptr<Block> freed(static_cast<Block*>(context));
      recycle(freed->memory, c10::Stream(freed->stream).device_index(), freed->stream);
    };
    return {block->memory, block, release, device};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(backing(to), backing(from), bytes);
  }
};

/// It frees nothing, since a copy may be on its way.
struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* const memory = allocate_pinned(bytes);
    return {memory, memory, c10::detail::deleteNothing, c10::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs /*none*/) {}

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  c10::DeviceIndex deviceCount() const override { return kDevices; }
  bool hasPrimaryContext(c10::DeviceIndex device) const override { return has_context(device); }
  bool isPinnedPtr(const void* memory) const override { return is_pinned(memory); }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    static auto* const allocator = new PinnedAllocator;
    return allocator;
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*device*/) const override {
    return at::detail::getDefaultCPUGenerator();
  }
};

}  // namespace

void check(cudaError_t status) {
  TORCH_CHECK(status == cudaSuccess, "CUDA error: ", cudaGetErrorString(status));
}

c10::Allocator& device_allocator() {
  static auto* const allocator = new DeviceAllocator;
  return *allocator;
}

C10_REGISTER_GUARD_IMPL(CUDA, Guard)

}  // namespace emulated

namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, emulated::Hooks)
}

namespace c10::cuda {

// As in LibTorch, the id of a pooled stream is odd, and that of an external one is its handle.
cudaStream_t CUDAStream::stream() const {
  return reinterpret_cast<cudaStream_t>(id() & ~StreamId{1});  // NOLINT(performance-no-int-to-ptr)
}

DeviceIndex device_count() { return emulated::kDevices; }

CUDAStream getStreamFromPool(bool /*high_priority*/, DeviceIndex device) {
  static std::mutex mutex;
  static std::array<std::array<cudaStream_t, emulated::kPooledStreams>, emulated::kDevices> pools;
  static size_t next = 0;
  device = emulated::index_or_current(device);
  const DeviceGuard on(Device(kCUDA, device));
  const std::scoped_lock lock(mutex);
  cudaStream_t& stream = pools.at(device).at(next++ % emulated::kPooledStreams);
  if (stream == nullptr) emulated::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return emulated::with_id(device, reinterpret_cast<StreamId>(stream) + 1);
}

CUDAStream getStreamFromExternal(cudaStream_t stream, DeviceIndex device) {
  return emulated::with_id(device, reinterpret_cast<StreamId>(stream));
}

CUDAStream getCurrentCUDAStream(DeviceIndex device) {
  return emulated::with_id(device,
                           emulated::current_streams.at(emulated::index_or_current(device)));
}

void setCurrentCUDAStream(CUDAStream stream) {
  emulated::current_streams.at(Stream(stream).device_index()) = stream.id();
}

}  // namespace c10::cuda
