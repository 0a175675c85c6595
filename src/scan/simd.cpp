#include "scan/simd.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "scan/simd.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>  // must precede highway.h
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace halfwatch::detail::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr size_t kStretchBytes = size_t{1} << 20;

/// Scans blocks of whole vectors with the cheapest of five loops that fits the data, guessing that
/// each block is like the one before: no new least magnitude, no zeros, zeros but nothing negative,
/// zeros, or Inf and NaN too. With four streams, a block is a piece of each quarter of a stretch.
template <class T, size_t kStreams = 1>
class Scan {
  using D = hn::CappedTag<T, 64 / sizeof(T)>;
  using S = hn::RebindToSigned<D>;
  using V = hn::Vec<D>;
  static constexpr size_t kMaxLanes = 64 / sizeof(T);
  static constexpr size_t kBlock = 4096 / sizeof(T);
  // A block after one with zeros is longer, to share the cost of adding up the lanes' counts.
  static constexpr size_t kBlockAmongZeros = 8 * kBlock;
  static_assert(sizeof(T) == 1 || kBlockAmongZeros <= hwy::LimitsMax<T>());
  static constexpr bool kMasks = HWY_TARGET <= HWY_AVX3;
  static constexpr T kSign = T{1} << (8 * sizeof(T) - 1);
  static constexpr T kMagnitude = kSign - 1;

  // The loops take four vectors at a time: so far apart, and then so much further on.
  static HWY_INLINE size_t apart() {
    return kStreams > 1 ? kStretchBytes / sizeof(T) / kStreams : hn::Lanes(D());
  }
  static HWY_INLINE size_t step() { return 4 * hn::Lanes(D()) / kStreams; }

  static HWY_INLINE V signed_max(V a, V b) {
    return hn::BitCast(D(), hn::Max(hn::BitCast(S(), a), hn::BitCast(S(), b)));
  }

  // Magnitudes leave the sign bit clear, and every instruction set compares signed lanes.
  static HWY_INLINE auto above(V magnitude, T bound) {
    return hn::RebindMask(
        D(), hn::Gt(hn::BitCast(S(), magnitude), hn::BitCast(S(), hn::Set(D(), bound))));
  }

  static HWY_INLINE V magnitude(V v) { return hn::And(v, hn::Set(D(), kMagnitude)); }

  // Subtracting one wraps zero round to the top, out of the way of the minimum.
  static HWY_INLINE V less_one(V v) { return hn::Sub(v, hn::Set(D(), 1)); }

  static HWY_INLINE T largest_lane(V v) {
    if constexpr (sizeof(T) > 1) {
      return hn::GetLane(hn::MaxOfLanes(D(), v));
    } else {
      std::array<T, kMaxLanes> lanes{};
      hn::StoreU(v, D(), lanes.data());
      return *std::max_element(lanes.begin(), lanes.end());
    }
  }

  // For the four vectors at `at`.
  static HWY_INLINE void prefetch(const T* at) {
    constexpr size_t kAhead = 768 / sizeof(T);
    if constexpr (kStreams > 1) return;
    for (size_t i = 0; i < 4 * hn::Lanes(D()); i += kMaxLanes) hwy::Prefetch(at + kAhead + i);
  }

  static HWY_INLINE bool at_most(V high, V low, uint64_t bound) {
    const auto largest = static_cast<T>(bound);
    return hn::AllFalse(D(),
                        hn::Or(above(magnitude(high), largest), above(magnitude(low), largest)));
  }

  // In all the loops, `high` is the signed maximum, `low` the unsigned maximum (the most negative
  // value), and `least` the minimum of magnitude - 1. All but the last leave them alone for a
  // block that needs the next loop.
  static HWY_INLINE bool plain(const T* data, size_t count, const Encoding& e, V& high, V& low,
                               V& least) {
    const D d;
    const size_t n = apart();
    V h = high;
    V l = low;
    V m = hn::Set(d, kMagnitude);
    for (size_t i = 0; i < count / kStreams; i += step()) {
      const V a = hn::LoadU(d, data + i);
      const V b = hn::LoadU(d, data + i + n);
      const V c = hn::LoadU(d, data + i + 2 * n);
      const V x = hn::LoadU(d, data + i + 3 * n);
      h = signed_max(h, signed_max(signed_max(a, b), signed_max(c, x)));
      l = hn::Max(l, hn::Max(hn::Max(a, b), hn::Max(c, x)));
      m = hn::Min(
          m, hn::Min(hn::Min(magnitude(a), magnitude(b)), hn::Min(magnitude(c), magnitude(x))));
    }
    if (!at_most(h, l, e.largest) || !hn::AllFalse(d, hn::Eq(m, hn::Zero(d)))) return false;
    high = h;
    low = l;
    least = hn::Min(least, less_one(m));
    return true;
  }

  // One instruction less, for whole blocks with no magnitude below `bound`. Taking that off every
  // element keeps their order, and wraps any smaller one round to beyond the finite ones. Returns
  // how many elements it took before a block that needs the next loop.
  static HWY_INLINE size_t none_below(const T* data, size_t count, const Encoding& e, T bound,
                                      V& high, V& low) {
    const D d;
    const size_t n = apart();
    const V back = hn::Set(d, static_cast<T>(-bound));  // an addition can take its load with it
    size_t taken = 0;
    V taken_high = hn::Add(hn::LoadU(d, data), back);
    V taken_low = taken_high;
    for (; taken + kBlock <= count; taken += kBlock, data += kBlock / kStreams) {
      V h = taken_high;
      V l = taken_low;
      V other_h = h;
      V other_l = l;
      // Two chains and not a tree, whose loads the compiler would issue backwards: that upsets the
      // CPU's prefetcher.
      const auto two = [&](const T* at) HWY_ATTR {
        const V a = hn::Add(hn::LoadU(d, at), back);
        h = signed_max(h, a);
        l = hn::Max(l, a);
        const V b = hn::Add(hn::LoadU(d, at + n), back);
        other_h = signed_max(other_h, b);
        other_l = hn::Max(other_l, b);
      };
      for (const T* at = data; at < data + kBlock / kStreams; at += step()) {
        // Whole cache lines run far enough ahead by themselves.
        if (hn::Lanes(d) < kMaxLanes) prefetch(at);
        two(at);
        two(at + 2 * n);
      }
      h = signed_max(h, other_h);
      l = hn::Max(l, other_l);
      if (!at_most(h, l, e.largest - bound)) break;
      taken_high = h;
      taken_low = l;
    }
    if (taken > 0) {
      high = signed_max(high, hn::Sub(taken_high, back));
      low = hn::Max(low, hn::Sub(taken_low, back));
    }
    return taken;
  }

  // The minimum is the complement's maximum.
  static HWY_INLINE T smallest_of(V least) {
    return static_cast<T>(static_cast<T>(~largest_lane(hn::Not(least))) + 1);
  }

  // Takes a vector of magnitudes into a count for each lane and a minimum. With masks, which cost
  // nothing in AVX-512, they are of the non-zero lanes and of `size`; without, of the zero lanes
  // and of `size` - 1.
  static HWY_INLINE void take(V size, V& counts, V& minimum) {
    const D d;
    if constexpr (kMasks) {
      const auto some = hn::Ne(size, hn::Zero(d));
      minimum = hn::IfThenElse(some, hn::Min(minimum, size), minimum);
      counts = hn::IfThenElse(some, hn::Add(counts, hn::Set(d, 1)), counts);
    } else {
      minimum = hn::Min(minimum, less_one(size));
      counts = hn::Sub(counts, hn::VecFromMask(d, hn::Eq(size, hn::Zero(d))));
    }
  }

  // Without `kSigns` it takes two instructions less, for what a ReLU or a softmax leaves.
  template <bool kSigns>
  static HWY_INLINE bool with_zeros(const T* data, size_t count, const Encoding& e, V& high, V& low,
                                    V& least, Tally& tally) {
    const D d;
    V h = high;
    V l = kSigns ? low : hn::Zero(d);
    // Two of each, since a masked instruction takes three cycles.
    V m = kMasks ? hn::Set(d, kSign) : least;
    V other_m = m;
    V counts = hn::Zero(d);
    V other_counts = counts;
    size_t zeros = 0;
    const auto one = [&](const T* at, V& counted, V& minimum) HWY_ATTR {
      const V v = hn::LoadU(d, at);
      const V size = kSigns ? magnitude(v) : v;
      if constexpr (kSigns) h = signed_max(h, v);
      l = hn::Max(l, v);
      take(size, counted, minimum);
      // A byte cannot count a block's zeros.
      if constexpr (sizeof(T) == 1) zeros += hn::CountTrue(d, hn::Eq(size, hn::Zero(d)));
    };
    const size_t n = apart();
    const T* const end = data + count / kStreams;
    for (; end - data >= static_cast<ptrdiff_t>(step()); data += step()) {
      prefetch(data);
      one(data, counts, m);
      one(data + n, other_counts, other_m);
      one(data + 2 * n, counts, m);
      one(data + 3 * n, other_counts, other_m);
    }
    for (; data < end; data += n) one(data, counts, m);
    if (!at_most(h, l, e.largest) || !(kSigns || hn::AllTrue(d, hn::Eq(l, magnitude(l)))))
      return false;
    if constexpr (sizeof(T) > 1) {
      const size_t counted = hn::GetLane(hn::SumOfLanes(d, hn::Add(counts, other_counts)));
      zeros = kMasks ? count - counted : counted;
    }
    m = hn::Min(m, other_m);
    high = kSigns ? h : signed_max(h, l);
    if constexpr (kSigns) low = l;
    least = kMasks ? hn::Min(least, less_one(magnitude(m))) : m;
    tally.zeros += zeros;
    return true;
  }

  static HWY_INLINE void with_anything(const T* data, size_t count, const Encoding& e, V& high,
                                       V& low, V& least, Tally& tally) {
    const D d;
    const auto inf = static_cast<T>(e.largest + 1);
    size_t special = 0;
    size_t zeros = 0;
    size_t pos_inf = 0;
    size_t neg_inf = 0;
    for (size_t i = 0; i < count; i += hn::Lanes(d)) {
      const V raw = hn::LoadU(d, data + i);
      const auto bad = e.minus_zero_nan ? hn::Eq(raw, hn::Set(d, kSign))
                                        : above(magnitude(raw), static_cast<T>(e.largest));
      const V v = hn::IfThenZeroElse(bad, raw);
      high = signed_max(high, v);
      low = hn::Max(low, v);
      least = hn::Min(least, less_one(magnitude(v)));
      special += hn::CountTrue(d, bad);
      zeros += hn::CountTrue(d, hn::Eq(magnitude(v), hn::Zero(d)));
      pos_inf += hn::CountTrue(d, hn::Eq(raw, hn::Set(d, inf)));
      neg_inf += hn::CountTrue(d, hn::Eq(raw, hn::Set(d, static_cast<T>(inf | kSign))));
    }
    if (!e.has_inf) pos_inf = neg_inf = 0;
    tally.zeros += zeros - special;
    tally.pos_inf += pos_inf;
    tally.neg_inf += neg_inf;
    tally.nan += special - pos_inf - neg_inf;
  }

  [[gnu::hot]] static HWY_NOINLINE void by_blocks(const T* data, size_t count, const Encoding& e,
                                                  Tally& tally) {
    const D d;
    V high = hn::Zero(d);
    V low = hn::Zero(d);
    V least = hn::Not(hn::Zero(d));
    bool had_zeros = false;
    bool had_special = false;
    T bound = 0;      // no less than the least magnitude so far
    int lowered = 0;  // how many blocks in a row have lowered it
    const auto block = [&](const T* from, size_t size) HWY_ATTR {
      const uint64_t zeros = tally.zeros;
      const uint64_t special = tally.nan + tally.pos_inf + tally.neg_inf;
      if (size % (4 * hn::Lanes(d)) == 0 && !had_zeros && !had_special &&
          plain(from, size, e, high, low, least)) {
        if (size < kBlock) return;
        const T before = std::exchange(bound, smallest_of(least));
        lowered = bound == before ? 0 : lowered + 1;
        return;
      }
      const bool finite = !had_special && !e.minus_zero_nan;
      const bool no_signs = had_zeros && hn::AllTrue(d, hn::Eq(low, magnitude(low)));
      if (!(finite && ((no_signs && with_zeros<false>(from, size, e, high, low, least, tally)) ||
                       with_zeros<true>(from, size, e, high, low, least, tally)))) {
        for (size_t stream = 0; stream < kStreams; ++stream)
          with_anything(from + stream * apart(), size / kStreams, e, high, low, least, tally);
      }
      had_zeros = tally.zeros != zeros;
      had_special = tally.nan + tally.pos_inf + tally.neg_inf != special;
    };
    // Fewer elements than a vector, padded with zeros that are then taken off the count.
    const auto partial = [&](const T* from, size_t size) HWY_ATTR {
      if (size == 0) return;
      alignas(64) std::array<T, kMaxLanes> padded{};
      std::memcpy(padded.data(), from, size * sizeof(T));
      with_anything(padded.data(), hn::Lanes(d), e, high, low, least, tally);
      tally.zeros -= hn::Lanes(d) - size;
    };

    const size_t lanes = hn::Lanes(d);
    if (count >= kBlock && kStreams == 1) {  // loads that straddle cache lines cost double
      const size_t head = (lanes - reinterpret_cast<uintptr_t>(data) / sizeof(T) % lanes) % lanes;
      partial(data, head);
      data += head;
      count -= head;
    }
    const size_t whole = count - count % lanes;
    for (size_t i = 0; i < whole;) {
      if (bound != 0 && lowered < 2 && !had_zeros && !had_special) {
        const size_t taken = none_below(data + i / kStreams, whole - i, e, bound, high, low);
        if (taken > 0) lowered = 0;
        i += taken;
        if (i == whole) break;
      }
      const size_t size =
          std::min(had_zeros && !had_special ? kBlockAmongZeros : kBlock, whole - i);
      block(data + i / kStreams, size);
      i += size;
    }
    partial(data + whole, count - whole);

    add_range(tally, e, largest_lane(high), largest_lane(low), smallest_of(least));
  }

  /// One core gets more from memory in several streams than in one. It goes backwards, since an op
  /// leaves the end of its output in the cache, and the next op begins at the start.
  static HWY_NOINLINE void by_stretches(const T* data, size_t count, const Encoding& e,
                                        Tally& tally) {
    constexpr size_t kStretch = kStretchBytes / sizeof(T);
    const size_t head = -reinterpret_cast<uintptr_t>(data) / sizeof(T) % kMaxLanes;
    size_t end = count - (count - head) % kStretch;
    if (end < count) by_blocks(data + end, count - end, e, tally);
    for (; end > head; end -= kStretch)
      Scan<T, 4>::by_blocks(data + end - kStretch, kStretch, e, tally);
    if (head > 0) by_blocks(data, head, e, tally);
  }

  template <class, size_t>
  friend class Scan;

 public:
  /// Most outputs of a small model are a few whole vectors, which need no choice of loop.
  static HWY_INLINE void run(const T* data, size_t count, const Encoding& e, Tally& tally) {
    const D d;
    V high = hn::Zero(d);
    V low = hn::Zero(d);
    V least = hn::Not(hn::Zero(d));
    if (count > kBlock / 4 || count % hn::Lanes(d) != 0 || e.minus_zero_nan ||
        !with_zeros<true>(data, count, e, high, low, least, tally)) {
      return (count * sizeof(T) < 2 * kStretchBytes ? by_blocks : by_stretches)(data, count, e,
                                                                                tally);
    }
    add_range(tally, e, largest_lane(high), largest_lane(low), smallest_of(least));
  }
};

}  // namespace

[[gnu::hot]] void scan_run(const void* data, size_t count, Format format, Tally& tally) {
  const Encoding& e = kEncodingOf[static_cast<size_t>(format)];
  const auto* bytes = static_cast<const uint8_t*>(data);
  if (e.sign == 0) {
    for (size_t i = 0; i < count; ++i) add_element(tally, e, bytes[i]);
  } else if (e.bytes == 1) {
    Scan<uint8_t>::run(bytes, count, e, tally);
  } else if (e.bytes == 2) {
    Scan<uint16_t>::run(static_cast<const uint16_t*>(data), count, e, tally);
  } else if (e.bytes == 4) {
    Scan<uint32_t>::run(static_cast<const uint32_t*>(data), count, e, tally);
  } else {
    Scan<uint64_t>::run(static_cast<const uint64_t*>(data), count, e, tally);
  }
}

}  // namespace halfwatch::detail::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace halfwatch::detail {

HWY_EXPORT(scan_run);

[[gnu::hot]] void scan_run(const void* data, size_t count, Format format, Tally& tally) {
  HWY_DYNAMIC_DISPATCH(scan_run)(data, count, format, tally);
}

}  // namespace halfwatch::detail
#endif
