// The CUDA runtime as its documentation has it, and as late as that allows: a stream is a queue
// whose work is done only when the host waits for it, or asks about it a second time.

#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>

#include "machine.h"

namespace emulated {

/// A place in a stream's queue.
struct Mark {
  cudaStream_t stream = nullptr;
  Clock clock{};  // all that comes before it
};

struct Work {
  std::function<void()> run{};
  Mark after{};
  bool on_host = false;
};

struct Capture {
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  size_t nodes = 0;
  bool invalidated = false;
};

}  // namespace emulated

struct CUstream_st {
  int device;
  std::deque<emulated::Work> queue{};
  uint64_t done = 0;
  emulated::Clock clock{};
  std::optional<emulated::Capture> capture{};
  bool destroyed = false;
};

struct CUevent_st {
  int device;
  emulated::Mark mark{};
  bool asked = false;
  bool captured = false;
};

struct CUgraph_st {
  size_t nodes;
};

namespace emulated {
namespace {

struct Injection {
  std::string function;
  cudaError_t error;
  int successes;
};

struct Machine {
  Machine() {
    for (int device = 0; device < kDevices; ++device) streams.push_back({device});
  }

  std::recursive_mutex mutex;
  std::deque<CUstream_st> streams;  // the default ones first
  std::deque<CUevent_st> events;
  std::array<bool, kDevices> contexts{};
  std::array<cudaError_t, kDevices> failures{};
  Clock host;
  std::optional<Injection> injection;
  int64_t waits = 0;
};

Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

thread_local int current_device = 0;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

/// Every call that needs a context: it makes one on the current device, and fails once that has.
/// `body` may throw its error.
template <class Body>
cudaError_t call(const char* name, const Body& body) {
  Machine& all = machine();
  const std::scoped_lock lock(all.mutex);
  all.contexts.at(current_device) = true;
  if (all.failures.at(current_device) != cudaSuccess) return all.failures.at(current_device);
  if (all.injection && all.injection->function == name && all.injection->successes-- == 0)
    return std::exchange(all.injection, std::nullopt)->error;
  try {
    body();
  } catch (const cudaError_t& error) {
    return error;
  }
  return cudaSuccess;
}

void require(bool condition, cudaError_t error) {
  if (!condition) throw cudaError_t{error};
}

CUstream_st& stream_of(cudaStream_t handle, int device = current_device) {
  CUstream_st& stream = handle != nullptr ? *handle : machine().streams.at(device);
  EXPECT_FALSE(stream.destroyed) << "a stream is used after it was destroyed";
  return stream;
}

void learn(Clock& clock, const Clock& other) {
  for (const auto& [stream, count] : other) clock[stream] = std::max(clock[stream], count);
}

/// Returns false if the work has gone into a graph.
bool enqueue(CUstream_st& stream, Work work) {
  if (stream.capture) {
    require(!stream.capture->invalidated, cudaErrorStreamCaptureInvalidated);
    ++stream.capture->nodes;
    return false;
  }
  learn(stream.clock, machine().host);
  learn(stream.clock, work.after.clock);
  stream.queue.push_back(std::move(work));
  stream.clock[&stream] = stream.done + stream.queue.size();
  return true;
}

Mark end_of(CUstream_st& stream) {
  stream.clock.try_emplace(&stream, 0);
  return {&stream, stream.clock};
}

bool reached(const Mark& mark) {
  return mark.stream == nullptr || mark.stream->done >= mark.clock.at(mark.stream);
}

/// Does the work before the mark. Only for a host that `waits` does it call host functions, which
/// may block.
bool advance(const Mark& mark, bool waits) {
  while (!reached(mark)) {
    const Work& work = mark.stream->queue.front();
    if (!advance(work.after, waits) || (work.on_host && !waits)) return false;
    if (work.run) work.run();
    mark.stream->queue.pop_front();
    ++mark.stream->done;
  }
  return true;
}

/// For the calls that a capture in progress forbids, even on other streams.
void unsafe_call(cudaStream_t about = nullptr) {
  for (CUstream_st& stream : machine().streams) {
    if (!stream.capture) continue;
    Capture& capture = *stream.capture;
    const bool own = capture.thread == std::this_thread::get_id();
    const bool forbids =
        own ? capture.mode != cudaStreamCaptureModeRelaxed &&
                  thread_mode != cudaStreamCaptureModeRelaxed
            : capture.mode == cudaStreamCaptureModeGlobal && thread_mode == capture.mode;
    if (!forbids && &stream != about) continue;
    capture.invalidated = true;
    require(false, cudaErrorStreamCaptureUnsupported);
  }
}

void settle(const Mark& mark, bool waits) {
  if (mark.stream != nullptr) {
    const cudaError_t failure = machine().failures.at(mark.stream->device);
    require(failure == cudaSuccess, failure);
  }
  if (waits && !reached(mark)) ++machine().waits;
  require(advance(mark, waits), cudaErrorNotReady);
  learn(machine().host, mark.clock);
}

void settle(CUstream_st& stream, bool waits) {
  unsafe_call(&stream);
  settle(end_of(stream), waits);
}

void settle(CUevent_st& event, bool waits) {
  require(!event.captured, cudaErrorCapturedEvent);
  unsafe_call();
  require(waits || reached(event.mark) || std::exchange(event.asked, true), cudaErrorNotReady);
  settle(event.mark, waits);
}

}  // namespace

cudaError_t launch(const char* name, cudaStream_t handle, std::span<const Access> accesses,
                   std::function<void()> work) {
  return call(name, [&] {
    CUstream_st& stream = stream_of(handle);
    require(stream.device == current_device, cudaErrorInvalidResourceHandle);
    if (!enqueue(stream, {std::move(work)})) return;
    for (const Access& access : accesses)
      note_access(access, stream.device, &stream, stream.clock, machine().host);
  });
}

void recycle(void* memory, int device, cudaStream_t handle) {
  const std::scoped_lock lock(machine().mutex);
  Clock before = handle != nullptr ? handle->clock : machine().streams.at(device).clock;
  learn(before, machine().host);
  deallocate(memory, machine().failures.at(device) == cudaSuccess ? &before : nullptr);
}

bool has_context(int device) {
  const std::scoped_lock lock(machine().mutex);
  return machine().contexts.at(device);
}

void fail_assert() {
  const std::scoped_lock lock(machine().mutex);
  for (CUstream_st& stream : machine().streams) advance(end_of(stream), /*waits=*/false);
  machine().failures.at(current_device) = cudaErrorAssert;
}

void inject(const std::string& function, cudaError_t error, int successes) {
  const std::scoped_lock lock(machine().mutex);
  machine().injection = {function, error, successes};
}

bool cancel_injection() {
  const std::scoped_lock lock(machine().mutex);
  return std::exchange(machine().injection, std::nullopt).has_value();
}

int64_t waits() {
  const std::scoped_lock lock(machine().mutex);
  return machine().waits;
}

}  // namespace emulated

using namespace emulated;

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorAssert             ? "device-side assert triggered"
         : error == cudaErrorMemoryAllocation ? "out of memory"
                                              : "emulated error";
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = kDevices, cudaSuccess; }

cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
  const std::scoped_lock lock(machine().mutex);
  machine().contexts.at(current_device = device) = true;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int /*device*/) {
  return call(__func__, [&] { *value = 1; });
}

cudaError_t cudaDeviceSynchronize() {
  return call(__func__, [] {
    for (CUstream_st& stream : machine().streams) {
      if (stream.device == current_device) settle(stream, /*waits=*/true);
    }
  });
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  return call(__func__, [&] { unsafe_call(), *memory = allocate(current_device, bytes); });
}

cudaError_t cudaMallocHost(void** memory, size_t bytes) {
  return call(__func__, [&] { unsafe_call(), *memory = allocate_pinned(bytes); });
}

cudaError_t cudaMemsetAsync(void* memory, int byte, size_t bytes, cudaStream_t stream) {
  return launch(__func__, stream, {{Access{memory, bytes, true}}},
                [=] { std::memset(backing(memory), byte, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  EXPECT_TRUE(is_pinned(to)) << "a copy to pageable memory makes the host wait";
  return launch(__func__, stream, {{Access{from, bytes, false}}},
                [=] { std::memcpy(to, backing(from), bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  EXPECT_EQ(flags, cudaStreamNonBlocking) << "any other stream waits for the default one";
  return call(__func__, [&] {
    machine().streams.push_back({current_device});
    *stream = &machine().streams.back();
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(__func__, [&] { stream_of(stream).destroyed = true; });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return call(__func__, [&] { settle(stream_of(stream), /*waits=*/false); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call(__func__, [&] { settle(stream_of(stream), /*waits=*/true); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  EXPECT_FALSE(event->captured) << "a stream is drawn into a graph";
  return call(__func__, [&] { enqueue(stream_of(stream), {.after = event->mark}); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* data) {
  return call(__func__, [&] {
    enqueue(stream_of(stream), {.run = [=] { function(data); }, .on_host = true});
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return call(__func__, [&] {
    machine().events.push_back({current_device});
    *event = &machine().events.back();
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return call(__func__, [&] {
    CUstream_st& stream = stream_of(handle);
    require(stream.device == event->device, cudaErrorInvalidResourceHandle);
    *event = {
        .device = event->device, .mark = end_of(stream), .captured = stream.capture.has_value()};
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call(__func__, [&] { settle(*event, /*waits=*/false); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return call(__func__, [&] { settle(*event, /*waits=*/true); });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return call(__func__, [&] { std::swap(*mode, thread_mode); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return call(__func__, [&] {
    const std::optional<Capture>& capture = stream_of(stream).capture;
    *status = !capture               ? cudaStreamCaptureStatusNone
              : capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                     : cudaStreamCaptureStatusActive;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return call(__func__, [&] {
    require(stream != nullptr && !stream->capture, cudaErrorStreamCaptureUnsupported);
    stream_of(stream).capture = {mode, std::this_thread::get_id()};
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return call(__func__, [&] {
    const std::optional<Capture> capture = std::exchange(stream_of(stream).capture, std::nullopt);
    require(capture && !capture->invalidated, cudaErrorStreamCaptureInvalidated);
    *graph = new CUgraph_st{capture->nodes};
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, size_t* count) {
  return call(__func__, [&] { *count = graph->nodes; });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call(__func__, [&] { delete graph; });
}
