#pragma once

// The scan kernels. The tests also compile this file for the host, under
// tests/devices/cuda/emulator.h.

#include <cstdint>
#include <type_traits>

#include "core/tally.h"
#include "scan/view.h"

namespace halfwatch::detail::cuda {

inline constexpr unsigned kThreads = 256;
inline constexpr unsigned kWarp = 32;
inline constexpr unsigned kLoadsInFlight = 4;

template <Format F>
struct Lanes {
  static constexpr int kBytes = encoding(F).bytes;
  static constexpr int kBits = 8 * kBytes;
  using Element =
      std::conditional_t<kBytes == 1, uint8_t,
                         std::conditional_t<kBytes == 2, uint16_t,
                                            std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;
  /// A register's worth of elements.
  using Word = std::conditional_t<kBytes == 8, uint64_t, uint32_t>;
  static constexpr int kPerWord = sizeof(Word) / kBytes;
  static constexpr Word kOnes = kBytes == 1 ? 0x01010101U : kBytes == 2 ? 0x00010001U : 1U;
  static constexpr Word kSigns = kOnes << (kBits - 1);

  static __device__ Element lane(Word word, int i) {
    return static_cast<Element>(word >> (i * kBits));
  }

  static __device__ Word max_unsigned(Word a, Word b) {
    if constexpr (kBytes == 1) return __vmaxu4(a, b);
    if constexpr (kBytes == 2) return __vmaxu2(a, b);
    return a > b ? a : b;
  }
  static __device__ Word max_signed(Word a, Word b) {
    using Signed = std::make_signed_t<Word>;
    if constexpr (kBytes == 1) return __vmaxs4(a, b);
    if constexpr (kBytes == 2) return __vmaxs2(a, b);
    return static_cast<Signed>(a) > static_cast<Signed>(b) ? a : b;
  }
  static __device__ Word min_unsigned(Word a, Word b) {
    if constexpr (kBytes == 1) return __vminu4(a, b);
    if constexpr (kBytes == 2) return __vminu2(a, b);
    return a < b ? a : b;
  }
  static __device__ unsigned count_signs(Word word) {
    if constexpr (kBytes == 8) return static_cast<unsigned>(word >> 63U);
    return __popc(static_cast<uint32_t>(word & kSigns));
  }
};

/// One thread's packed minima and maxima. Words with Inf or NaN go to the tally element by element.
template <Format F>
struct Range {
  using L = Lanes<F>;
  using Word = typename L::Word;

  Word high = 0;
  Word low = 0;
  Word least = ~Word{0};  // of magnitude - 1 within the magnitude's bits, so zero comes last

  __device__ void add(const uint4& packet, Tally& tally) {
    if constexpr (L::kBytes == 8) {
      const Word words[] = {packet.x | Word{packet.y} << 32U,
                            packet.z | Word{packet.w} << 32U};  // NOLINT
      add_words(words, tally);
    } else {
      const Word words[] = {packet.x, packet.y, packet.z, packet.w};  // NOLINT
      add_words(words, tally);
    }
  }

  template <int N>
  __device__ void add_words(const Word (&words)[N], Tally& tally) {  // NOLINT(*-avoid-c-arrays)
    constexpr Encoding e = encoding(F);
    // Adding this to a magnitude carries into the sign bit just when it is past the largest.
    constexpr Word kToSign = ~L::kSigns - L::kOnes * static_cast<Word>(e.sign == 0 ? 0 : e.largest);
    Word special = e.sign == 0 ? L::kSigns : 0;
    for (const Word word : words) {
      const Word magnitude = word & ~L::kSigns;
      special |= e.minus_zero_nan ? word & ~(magnitude + ~L::kSigns) : magnitude + kToSign;
    }
    if ((special & L::kSigns) != 0) {
#pragma unroll
      for (const Word word : words) {  // unrolled, or `words` would have to live in memory
#pragma unroll 1
        for (int i = 0; i < L::kPerWord; ++i) add_element(tally, e, L::lane(word, i));
      }
      return;
    }
    unsigned non_zero = 0;
    for (const Word word : words) {
      // Magnitude - 1, with the sign bit set unless the magnitude was zero.
      const Word less_one = (word & ~L::kSigns) + ~L::kSigns;
      high = L::max_signed(high, word);
      low = L::max_unsigned(low, word);
      least = L::min_unsigned(least, less_one ^ L::kSigns);
      non_zero += L::count_signs(less_one);
    }
    tally.zeros += N * L::kPerWord - non_zero;
  }

  __device__ void unpack(Tally& tally) const {
    constexpr Encoding e = encoding(F);
    for (int i = 0; i < L::kPerWord; ++i) {
      const auto smallest = static_cast<typename L::Element>(L::lane(least, i) + 1);
      add_range(tally, e, L::lane(high, i), L::lane(low, i), smallest);
    }
  }
};

__device__ inline void reduce_warp(Tally& tally) {
  for (unsigned step = kWarp / 2; step > 0; step /= 2) {
    const auto other = [step](uint64_t mine) {
      return static_cast<uint64_t>(
          __shfl_xor_sync(0xffffffffU, static_cast<unsigned long long>(mine), step));
    };
    merge(tally,
          Tally{other(tally.positive), other(tally.negative), other(tally.least_inverted),
                other(tally.nan), other(tally.pos_inf), other(tally.neg_inf), other(tally.zeros)});
  }
}

/// Every thread of the block must call it.
__device__ inline void reduce_block(Tally& tally, Tally* slot) {
  __shared__ Tally warps[kThreads / kWarp];  // NOLINT(*-avoid-c-arrays)
  reduce_warp(tally);
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = tally;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (unsigned warp = 1; warp < kThreads / kWarp; ++warp) merge(tally, warps[warp]);
  using Atomic = unsigned long long;
  const auto raise = [](uint64_t& field, uint64_t value) {
    if (value != 0) atomicMax(reinterpret_cast<Atomic*>(&field), static_cast<Atomic>(value));
  };
  const auto add = [](uint64_t& field, uint64_t value) {
    if (value != 0) atomicAdd(reinterpret_cast<Atomic*>(&field), static_cast<Atomic>(value));
  };
  raise(slot->positive, tally.positive);
  raise(slot->negative, tally.negative);
  raise(slot->least_inverted, tally.least_inverted);
  add(slot->nan, tally.nan);
  add(slot->pos_inf, tally.pos_inf);
  add(slot->neg_inf, tally.neg_inf);
  add(slot->zeros, tally.zeros);
}

__device__ inline int64_t thread_number() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline int64_t thread_count() { return int64_t{gridDim.x} * kThreads; }

template <Format F>
__global__ void __launch_bounds__(kThreads)
    scan_contiguous(const void* __restrict__ data, int64_t count, Tally* slot) {
  using Element = typename Lanes<F>::Element;
  constexpr Encoding e = encoding(F);
  constexpr int64_t kPerPacket = sizeof(uint4) / sizeof(Element);
  const auto* elements = static_cast<const Element*>(data);
  const auto skew =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(data) / sizeof(Element) % kPerPacket);
  const int64_t to_aligned = (kPerPacket - skew) % kPerPacket;
  const int64_t head = to_aligned < count ? to_aligned : count;
  const int64_t packets = (count - head) / kPerPacket;
  const int64_t tail = head + packets * kPerPacket;
  const auto* body = reinterpret_cast<const uint4*>(elements + head);
  const int64_t me = thread_number();
  const int64_t step = thread_count();

  Tally tally{};
  Range<F> range;
  int64_t i = me;
  for (; i + (kLoadsInFlight - 1) * step < packets; i += kLoadsInFlight * step) {
    uint4 loaded[kLoadsInFlight];  // NOLINT(*-avoid-c-arrays)
#pragma unroll
    for (unsigned k = 0; k < kLoadsInFlight; ++k) loaded[k] = body[i + k * step];
#pragma unroll
    for (const uint4& packet : loaded) range.add(packet, tally);
  }
  for (; i < packets; i += step) {
    const uint4 packet = body[i];
    range.add(packet, tally);
  }
  range.unpack(tally);
  if (me < head) add_element(tally, e, elements[me]);
  if (tail + me < count) add_element(tally, e, elements[tail + me]);
  reduce_block(tally, slot);
}

/// The innermost dimension is read `Width` elements at a time: one, or a 16-byte packet.
template <Format F, int Width>
__global__ void __launch_bounds__(kThreads)
    scan_strided(const __grid_constant__ View view, Tally* slot) {
  using Element = typename Lanes<F>::Element;
  constexpr Encoding e = encoding(F);
  Tally tally{};
  Range<F> range;
  const int64_t per_row = view.sizes[0] / Width;
  for (int64_t i = thread_number(); i < view.count / Width; i += thread_count()) {
    int64_t offset = i % per_row * Width * view.strides[0];
    int64_t rest = i / per_row;
    for (int d = 1; d < view.rank; ++d) {
      offset += rest % view.sizes[d] * view.strides[d];
      rest /= view.sizes[d];
    }
    const Element* at = static_cast<const Element*>(view.data) + offset;
    if constexpr (Width == 1) {
      add_element(tally, e, *at);
    } else {
      const uint4 packet = *reinterpret_cast<const uint4*>(at);
      range.add(packet, tally);
    }
  }
  range.unpack(tally);
  reduce_block(tally, slot);
}

/// Whether every row of the view is made of whole, aligned packets.
inline bool rows_are_packets(const View& view, int64_t per_packet) {
  bool whole = view.strides[0] == 1 && view.sizes[0] % per_packet == 0 &&
               reinterpret_cast<uintptr_t>(view.data) % sizeof(uint4) == 0;
  for (int d = 1; d < view.rank; ++d) whole = whole && view.strides[d] % per_packet == 0;
  return whole;
}

/// Picks the kernel and the grid for a view, and calls `launch(kernel, blocks, arguments...)` once.
template <int FormatNumber = 0, class Launch>
void dispatch(const View& view, Tally* slot, int64_t max_blocks, const Launch& launch) {
  if constexpr (FormatNumber < kFormats) {
    constexpr auto F = static_cast<Format>(FormatNumber);
    if (view.format != F) return dispatch<FormatNumber + 1>(view, slot, max_blocks, launch);
    constexpr int kPerPacket = sizeof(uint4) / Lanes<F>::kBytes;
    const auto blocks = [&](int64_t per_load) {
      const int64_t wanted = view.count / (per_load * kLoadsInFlight * kThreads) + 1;
      return static_cast<unsigned>(wanted < max_blocks ? wanted : max_blocks);
    };
    if (view.contiguous()) {
      launch(scan_contiguous<F>, blocks(kPerPacket), view.data, view.count, slot);
    } else if (rows_are_packets(view, kPerPacket)) {
      launch(scan_strided<F, kPerPacket>, blocks(kPerPacket), view, slot);
    } else {
      launch(scan_strided<F, 1>, blocks(1), view, slot);
    }
  }
}

}  // namespace halfwatch::detail::cuda
