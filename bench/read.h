#pragma once

#include <cstddef>
#include <cstdint>

namespace bench {

/// A plain read: ORs `bytes` of aligned memory together with the CPU's widest loads.
uint64_t read_all(const void* data, size_t bytes);

/// The same by a CUDA kernel, launched on the default stream.
void read_all_on_gpu(const void* data, size_t bytes);

}  // namespace bench
