#include <gtest/gtest.h>

#include <cstring>
#include <random>
#include <utility>

#include "devices/cuda/emulator.h"  // must precede the kernels
#include "kernels.cuh"
#include "support/reference.h"

namespace halfwatch::detail {
namespace {

/// From the formats' definitions, without the library's decoding.
double value_of(Format format, uint64_t bits) {
  if (format == Format::e8m0fnu)
    return bits == 0xff ? NAN : std::ldexp(1.0, static_cast<int>(bits) - 127);
  if (format == Format::e5m3fnu && bits == 0xff) return NAN;
  if (format == Format::fp64) return std::bit_cast<double>(bits);
  const Encoding e = encoding(format);
  const uint64_t unit = uint64_t{1} << e.mantissa_bits;
  const uint64_t exponent = (bits & ~e.sign) / unit;
  const auto fraction = static_cast<double>(bits % unit) / static_cast<double>(unit);
  const double sign = (bits & e.sign) != 0 ? -1 : 1;
  if (e.has_inf && exponent == e.sign / unit - 1) return fraction == 0 ? sign * HUGE_VAL : NAN;
  if ((format == Format::e4m3fn && (bits & 0x7fU) == 0x7f) || (e.minus_zero_nan && bits == e.sign))
    return NAN;
  return sign * std::ldexp(exponent == 0 ? 2 * fraction : 1 + fraction,
                           static_cast<int>(exponent) - e.bias);
}

class Emulated : public ::testing::TestWithParam<Format> {
 protected:
  const Encoding e = encoding(GetParam());
  const int64_t per_packet = 16 / e.bytes;
  std::mt19937_64 random{7};
  std::vector<std::max_align_t> memory;

  char* at(int64_t index) { return reinterpret_cast<char*>(memory.data()) + index * e.bytes; }
  void set(int64_t index, uint64_t bits) { std::memcpy(at(index), &bits, e.bytes); }

  /// NaN all round, so that reading one element too many shows.
  void allocate(int64_t count) {
    memory.resize(count * e.bytes / sizeof(std::max_align_t) + 4);
    for (int64_t i = 0; i < count + per_packet; ++i)
      set(i, e.minus_zero_nan ? e.sign : ~uint64_t{0});
  }

  uint64_t random_bits(bool with_specials) {
    const uint64_t sign = random() & e.sign;
    const uint64_t roll = random() % 64;
    if (roll < 8) return e.minus_zero_nan ? 0 : sign;
    if (roll == 8 && with_specials)
      return e.minus_zero_nan ? e.sign : sign | (e.largest + (e.mantissa_bits == 0 ? 0 : 1));
    return sign | (1 + random() % (e.largest - 1));
  }

  Stats scan(int64_t offset, const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides,
             int64_t max_blocks) {
    View view{};
    view.data = at(offset);
    view.format = GetParam();
    set_layout(view, sizes, strides);
    Tally slot{};
    int launches = 0;
    cuda::dispatch(view, &slot, max_blocks, [&](auto kernel, unsigned blocks, auto... arguments) {
      emulator::launch(blocks, cuda::kThreads, [&] { kernel(arguments...); });
      ++launches;
    });
    EXPECT_EQ(launches, 1);
    return to_stats(slot, view.format, view.count, view.repeat);
  }

  void check(int64_t offset, const std::vector<int64_t>& sizes, const std::vector<int64_t>& strides,
             int64_t max_blocks) {
    std::vector<int64_t> indices = {offset};
    for (size_t d = 0; d < sizes.size(); ++d) {
      for (const int64_t start : std::exchange(indices, {})) {
        for (int64_t i = 0; i < sizes[d]; ++i) indices.push_back(start + i * strides[d]);
      }
    }
    allocate(std::ranges::max(indices) + 1);
    const bool with_specials = random() % 2 == 0;
    for (const int64_t index : indices) set(index, random_bits(with_specials));
    Stats expected;
    for (const int64_t index : indices) {
      uint64_t bits = 0;
      std::memcpy(&bits, at(index), e.bytes);
      add_to_reference(expected, value_of(GetParam(), bits));
    }
    ASSERT_EQ(scan(offset, sizes, strides, max_blocks), expected)
        << "offset " << offset << ", sizes " << ::testing::PrintToString(sizes);
  }
};

TEST_P(Emulated, ContiguousAtEveryAlignment) {
  for (int64_t offset = 0; offset < per_packet; ++offset) {
    const int64_t head = (per_packet - offset) % per_packet;
    for (const int64_t count :
         {head - 1, head, head + 1, head + per_packet, head + 2 * per_packet - 1}) {
      if (count > 0) check(offset, {count}, {1}, 1);
    }
  }
}

TEST_P(Emulated, ContiguousAroundWarpsBlocksAndTheUnrolledLoop) {
  const int64_t block = cuda::kThreads;
  for (const int64_t packets :
       {int64_t{cuda::kWarp}, block, 3 * block, 4 * block, 8 * block, 14 * block, 16 * block}) {
    for (const int64_t nudge : {-per_packet, int64_t{-1}, int64_t{0}, int64_t{1}, per_packet}) {
      check(nudge == 1 ? 1 : 0, {packets * per_packet + nudge}, {1}, 2);
    }
  }
}

TEST_P(Emulated, StridedLayouts) {
  const int64_t p = per_packet;
  check(0, {40, 3 * p}, {5 * p, 1}, 2);  // rows of whole packets
  check(0, {9, 70, 2 * p}, {400 * p, 4 * p, 1}, 2);
  check(1, {40, 3 * p}, {5 * p, 1}, 2);  // the same rows, unaligned
  check(0, {40, 3 * p}, {5 * p + 1, 1}, 2);
  check(0, {40, 3 * p - 1}, {5 * p, 1}, 2);
  check(3, {2049}, {3}, 3);
  check(0, {7, 5, 33}, {0, 1, 6}, 1);  // expanded and transposed
  check(0, {30, 30}, {1, 1}, 1);       // overlapping windows
  check(5, {}, {}, 1);
}

TEST_P(Emulated, EveryExponentAndBoundaryPattern) {
  // Whole ranges of patterns at once, so that each is met in a packed word beside its neighbours.
  const int64_t count = e.bytes == 1 ? 256 : 65536;
  const int shift = e.bytes <= 2 ? 0 : 8 * e.bytes - 16;
  const int64_t part = count / 16;
  allocate(count);
  for (int64_t first = 0; first < count; first += part) {
    Stats expected;
    for (int64_t i = first; i < first + part; ++i) {
      set(i, static_cast<uint64_t>(i) << shift);
      add_to_reference(expected, value_of(GetParam(), static_cast<uint64_t>(i) << shift));
    }
    ASSERT_EQ(scan(first, {part}, {1}, 1), expected);
  }
}

#define HALFWATCH_FORMAT(format, ...) Format::format,
constexpr std::array kAllFormats = {HALFWATCH_FORMATS(HALFWATCH_FORMAT)};
#undef HALFWATCH_FORMAT

INSTANTIATE_TEST_SUITE_P(Formats, Emulated, ::testing::ValuesIn(kAllFormats),
                         [](const auto& info) { return std::string(limits(info.param).name); });

}  // namespace
}  // namespace halfwatch::detail
