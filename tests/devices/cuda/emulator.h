#pragma once

// Just enough of CUDA to run cuda/kernels.cuh on the host. The threads of a block are fibers that
// take turns from one shuffle or barrier to the next; blocks run one after another.

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static

struct Index {
  unsigned x;
};
extern Index threadIdx;
extern Index blockIdx;
extern Index gridDim;

namespace emulator {

/// Throws std::logic_error if the kernel breaks a rule that a GPU would hold it to.
void launch(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
void violation(const char* what);
uint64_t shuffle_xor(uint64_t value, unsigned mask);
void barrier();

template <class Lane, class Pick>
uint32_t by_lane(uint32_t a, uint32_t b, Pick pick) {
  uint32_t result = 0;
  for (unsigned shift = 0; shift < 32; shift += 8 * sizeof(Lane)) {
    const Lane lane = pick(static_cast<Lane>(a >> shift), static_cast<Lane>(b >> shift));
    result |= uint32_t{static_cast<std::make_unsigned_t<Lane>>(lane)} << shift;
  }
  return result;
}

}  // namespace emulator

/// Copying one is the 16-byte load, which a GPU allows only at an aligned address.
struct uint4 {
  uint32_t x = 0, y = 0, z = 0, w = 0;

  uint4() = default;
  uint4(const uint4& other) { *this = other; }
  uint4& operator=(const uint4& other) {  // NOLINT(bugprone-unhandled-self-assignment)
    if (reinterpret_cast<uintptr_t>(&other) % 16 != 0)
      emulator::violation("misaligned 16-byte load");
    x = other.x, y = other.y, z = other.z, w = other.w;
    return *this;
  }
};

inline uint32_t __vmaxu4(uint32_t a, uint32_t b) {
  return emulator::by_lane<uint8_t>(a, b, std::ranges::max);
}
inline uint32_t __vmaxu2(uint32_t a, uint32_t b) {
  return emulator::by_lane<uint16_t>(a, b, std::ranges::max);
}
inline uint32_t __vmaxs4(uint32_t a, uint32_t b) {
  return emulator::by_lane<int8_t>(a, b, std::ranges::max);
}
inline uint32_t __vmaxs2(uint32_t a, uint32_t b) {
  return emulator::by_lane<int16_t>(a, b, std::ranges::max);
}
inline uint32_t __vminu4(uint32_t a, uint32_t b) {
  return emulator::by_lane<uint8_t>(a, b, std::ranges::min);
}
inline uint32_t __vminu2(uint32_t a, uint32_t b) {
  return emulator::by_lane<uint16_t>(a, b, std::ranges::min);
}
inline int __popc(uint32_t x) { return std::popcount(x); }
inline void __syncthreads() { emulator::barrier(); }
inline unsigned long long __shfl_xor_sync(unsigned /*lanes*/, unsigned long long value,
                                          unsigned mask) {
  return emulator::shuffle_xor(value, mask);
}
inline void atomicAdd(unsigned long long* to, unsigned long long value) { *to += value; }
inline void atomicMax(unsigned long long* to, unsigned long long value) {
  *to = std::max(*to, value);
}
// NOLINTEND(bugprone-reserved-identifier)
