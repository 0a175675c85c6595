#pragma once

// What a compiled model calls around each of its kernels. Packages outlive this library, so a
// version of it never changes, and every later library takes it. docs/reference.md has the details.

#include <halfwatch/error.h>
#include <stdint.h>  // NOLINT(modernize-deprecated-headers)

// NOLINTBEGIN(readability-identifier-naming, performance-enum-size)
extern "C" {

enum halfwatch_probe_event { HALFWATCH_BEFORE, HALFWATCH_AFTER, HALFWATCH_THREW };

struct halfwatch_probe_v1 {
  int32_t event;
  const char* description;  ///< JSON, the same at each run of this kernel
  void** cache;             ///< one for each description: null at first, and then the library's
  void** state;          ///< null before the kernel. If it is set then, a second call must follow
  void* const* tensors;  ///< AtenTensorHandles
  int64_t tensor_count;
  const double* sizes;
  int64_t size_count;
  void* stream;  ///< the kernel's cudaStream_t; null for the current one
};

/// `call` is the struct of that version. Never throws.
HALFWATCH_API void halfwatch_probe(uint32_t version, const void* call);
}
// NOLINTEND(readability-identifier-naming, performance-enum-size)
