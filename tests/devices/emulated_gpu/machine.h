#pragma once

// Two emulated GPUs: what the stand-ins for CUDA and LibTorch share, and what a test can do to
// them. A breach of CUDA's rules that a GPU would not report fails the test that is running.

#include <cuda_runtime_api.h>

#include <functional>
#include <map>
#include <span>
#include <string>

namespace emulated {

inline constexpr int kDevices = 2;

// memory.cpp

/// For each stream, how much of its work is known to be done.
using Clock = std::map<cudaStream_t, uint64_t>;

struct Access {
  const void* memory;  // on a device
  size_t bytes;
  bool writes;
};

/// The host crashes if it follows a device's pointer, and must go through this.
void* backing(const void* on_device);
/// Filled with NaN.
void* allocate(int device, size_t bytes);
void* allocate_pinned(size_t bytes);
bool is_pinned(const void* memory);
/// Checks that the stream's latest work, which comes after all of `before`, races with no other.
void note_access(const Access& access, int device, cudaStream_t stream, const Clock& before,
                 const Clock& host);
/// Checks that all use of the memory lies in `before`, if that is given.
void deallocate(void* memory, const Clock* before);

// runtime.cpp

/// Queues `work`, if any, on a stream of the current device.
cudaError_t launch(const char* name, cudaStream_t stream, std::span<const Access> accesses,
                   std::function<void()> work = {});
/// Frees memory as a caching allocator does, for the next kernel on that stream to overwrite.
void recycle(void* memory, int device, cudaStream_t stream);
bool has_context(int device);
/// The current device does the work that it has, and then fails every call for good.
void fail_assert();
/// After `successes` more, one call of the function gives `error` and does nothing.
void inject(const std::string& function, cudaError_t error, int successes = 0);
/// Returns whether there was an injected error that no call had met yet.
bool cancel_injection();

/// How often the host has waited for work that was not done.
int64_t waits();

// torch_kernels.cpp

/// How many bytes LibTorch has copied from a device to the host.
int64_t bytes_to_host();

// launch.cpp

/// How many elements halfwatch's kernels have been given.
int64_t elements_scanned();

}  // namespace emulated
