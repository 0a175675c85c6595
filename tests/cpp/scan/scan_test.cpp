#include <hwy/targets.h>

#include <random>

#include "support/support.h"

namespace halfwatch {
namespace {

#define HALFWATCH_DTYPE(format, name, scalar_type, ...) at::ScalarType::scalar_type,
constexpr std::array kDtypes = {HALFWATCH_DTYPES(HALFWATCH_DTYPE)};
#undef HALFWATCH_DTYPE

/// One instruction set of this CPU, or 0 for the GPU.
class Scan : public ::testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override {
    if (GetParam() == 0) return require_gpu();
    hwy::SetSupportedTargetsForTest(GetParam());
  }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
  static at::Device device() { return GetParam() == 0 ? at::kCUDA : at::kCPU; }
};

std::vector<int64_t> scanners() {
  std::vector<int64_t> all = hwy::SupportedAndGeneratedTargets();
  all.push_back(0);
  return all;
}

INSTANTIATE_TEST_SUITE_P(Isa, Scan, ::testing::ValuesIn(scanners()), [](const auto& info) {
  return std::string(info.param == 0 ? "gpu" : hwy::TargetName(info.param));
});

TEST_P(Scan, EveryNarrowPatternAloneAndAmongOthers) {
  for (const at::ScalarType dtype : kDtypes) {
    if (c10::elementSize(dtype) > 2) continue;
    const bool byte = c10::elementSize(dtype) == 1;
    const at::Tensor all =
        (byte ? at::arange(256).to(at::kByte) : at::arange(-32768, 32768).to(at::kShort))
            .view(dtype);
    const at::Tensor there = all.to(device());
    ASSERT_EQ(stats(there), reference_stats(all)) << dtype;
    const at::Tensor values = all.to(at::kDouble);
    const int64_t step =
        byte || device() == at::kCPU ? 1 : 61;  // each one is a round trip to a GPU
    for (int64_t i = 0; i < all.numel(); i += step) {
      Stats expected;
      add_to_reference(expected, values.const_data_ptr<double>()[i]);
      ASSERT_EQ(stats(there.narrow(0, i, 1)), expected) << dtype << " pattern " << i;
    }
  }
}

TEST_P(Scan, OneOddValueAnywhereInALongRun) {
  at::manual_seed(0);
  std::mt19937 random(0);
  for (const at::ScalarType dtype : kDtypes) {
    const at::Tensor plain = (at::rand({40009}) + 1) * (at::randint(2, {40009}) * 2 - 1);
    for (const double odd :
         {0.0, -0.0, 100.0, -100.0, 0.03125, -0.875, kInf, -kInf, std::nan("")}) {
      const at::Tensor x = plain.clone();
      x[static_cast<int64_t>(random() % x.numel())] = odd;
      const at::Tensor narrow =
          x.to(dtype).to(device()).slice(0, static_cast<int64_t>(random() % 3));
      ASSERT_EQ(stats(narrow), reference_stats(narrow)) << dtype << " with " << odd;
    }
  }
}

TEST_P(Scan, ValuesJustOutsideARangeThatHasSettled) {
  for (const at::ScalarType dtype : kDtypes) {
    for (const double sign : {1.0, -1.0}) {
      for (const double odd : {0.75, 1.0, 1.5, 0.0, -0.0, -0.75, -1.0, -1.5, kInf, -kInf}) {
        const at::Tensor x = at::full({24000}, sign);
        x[20001] = odd;
        const at::Tensor narrow = x.to(dtype).to(device());
        ASSERT_EQ(stats(narrow), reference_stats(narrow)) << dtype << " " << sign << " " << odd;
      }
    }
  }
}

TEST_P(Scan, OneOddValueAmongWhatAReluLeaves) {
  at::manual_seed(4);
  for (const at::ScalarType dtype : kDtypes) {
    for (const int64_t count : {64, 256, 24000}) {
      for (const double odd : {0.0, -0.0, 0.015625, 100.0, -0.5, kInf, -kInf, std::nan("")}) {
        const at::Tensor x = (at::rand({count}) + 1) * at::randint(2, {count});
        x[count * 3 / 4] = odd;
        const at::Tensor narrow = x.to(dtype).to(device());
        ASSERT_EQ(stats(narrow), reference_stats(narrow)) << dtype << " " << count << " " << odd;
      }
    }
  }
}

TEST_P(Scan, CountsMoreZerosAndOthersThanALaneHolds) {
  for (const at::ScalarType dtype : kDtypes) {
    for (const auto& [most, some] : {std::pair(0.0, 2.0), {0.0, 0.0}, {2.0, 0.0}, {-2.0, -0.0}}) {
      const at::Tensor x = at::full({150001}, most);
      x.slice(0, 0, x.numel(), 301).fill_(some);
      const at::Tensor narrow = x.to(dtype).to(device());
      ASSERT_EQ(stats(narrow), reference_stats(narrow)) << dtype << " " << most << " " << some;
    }
  }
}

TEST_P(Scan, StretchesOfDifferentRangesInAnyOrder) {
  at::manual_seed(3);
  std::mt19937 random(3);
  const auto below = [&](int64_t n) { return static_cast<int64_t>(random() % n); };
  for (const at::ScalarType dtype : kDtypes) {
    for (int round = 0; round < 20; ++round) {
      at::Tensor x = at::rand({below(2) == 0 ? 32768 : 30000 + below(3000)}) + 1;
      for (int64_t from = 0; from < x.numel();) {
        const int64_t to = from + 1 + below(9000);
        x.slice(0, from, to) *=
            std::ldexp(below(3) - 1 + (below(8) == 0 ? 0 : 0.5), static_cast<int>(below(9) - 4));
        from = to;
      }
      x = x.to(dtype).to(device());
      ASSERT_EQ(stats(x), reference_stats(x)) << dtype << " in round " << round;
    }
  }
}

TEST_P(Scan, OddValuesInEachStreamOfALongRun) {
  at::manual_seed(5);
  std::mt19937 random(5);
  for (const at::ScalarType dtype : kDtypes) {
    // Two threads each get whole stretches, and something before and after them.
    const int64_t count = (int64_t{9} << 19) / static_cast<int64_t>(c10::elementSize(dtype)) + 77;
    const at::Tensor x = at::rand({count}) + 1;
    x.slice(0, count / 2, count * 3 / 4, 3).zero_();
    const at::Tensor narrow = x.to(dtype).to(device()).slice(0, 3);
    const at::Tensor odd = at::tensor({0.0, 100.0, -0.5, 0.03125, kInf, -kInf, std::nan("")});
    for (int64_t i = 0; i < 70; ++i)
      narrow[static_cast<int64_t>(random() % narrow.numel())] =
          odd[i < 7 ? i : i % 2 * 6].to(dtype);
    ASSERT_EQ(stats(narrow), reference_stats(narrow)) << dtype;
  }
}

TEST_P(Scan, RandomBitsInRandomLayouts) {
  at::manual_seed(1);
  std::mt19937 random(1);
  const auto below = [&](int64_t n) { return static_cast<int64_t>(random() % n); };
  for (const at::ScalarType dtype : kDtypes) {
    const at::Tensor bytes = at::randint(256, {1 << 20}, at::kByte) *
                             at::rand({1 << 17, 1}).gt(0.2).expand({-1, 8}).flatten();
    const at::Tensor memory = bytes.to(device()).view(dtype);
    for (int round = 0; round < 60; ++round) {
      std::vector<int64_t> sizes;
      std::vector<int64_t> strides;
      const int64_t rank = below(5);
      for (int64_t d = 0; d < rank; ++d) {
        sizes.push_back(below(rank == 1 ? 3000 : d == 0 ? 300 : 7));
        strides.push_back(below(3) == 0 ? below(2) : below(rank == 1 ? 9 : 330));
      }
      const at::Tensor view = memory.as_strided(sizes, strides, below(100));
      ASSERT_EQ(stats(view), reference_stats(view)) << dtype << view.sizes() << view.strides();
    }
  }
}

TEST_P(Scan, LargeTensorsAreSplitAmongThreads) {
  at::manual_seed(2);
  const at::Tensor x = at::randn({1031, 1103}).relu().to(at::kHalf).to(device());
  x[1030][1102] = -kInf;
  for (const at::Tensor& view : {x, x.t(), x.slice(1, 1), x.slice(1, 0, 1103, 2)})
    ASSERT_EQ(stats(view), reference_stats(view));
}

ON_EVERY_SCANNER(Tensors);

TEST_P(Tensors, MoreThanTwoToThe31Elements) {
  if (GetParam() == "late") GTEST_SKIP() << "stats() never waits for a batch";
  constexpr int64_t kCount = (int64_t{1} << 31) + 77;
  const at::Tensor bytes = at::zeros({kCount}, at::TensorOptions(at::kByte).device(device()));
  bytes[kCount - 1] = 0x7e;
  const Stats found = stats(bytes.view(at::kFloat8_e4m3fn));
  EXPECT_EQ(found.zeros, kCount - 1);
  EXPECT_EQ(found.max, 448);
  EXPECT_EQ(stats(full(0, {1}).expand({int64_t{1} << 40})).zeros, int64_t{1} << 40);
}

TEST_P(Tensors, ComplexSparseAndNestedAreReadByTheirValues) {
  const at::Tensor parts = values({1, -2, 0, kInf}, at::kFloat);
  const at::Tensor complex = at::view_as_complex(parts.view({2, 2}));
  EXPECT_EQ(stats(complex), reference_stats(parts));
  EXPECT_EQ(stats(complex.conj()), reference_stats(values({1, 2, 0, -kInf})));
  EXPECT_EQ(stats(parts._neg_view()), reference_stats(parts.neg()));
  EXPECT_EQ(stats(parts.to_sparse()), reference_stats(values({1, -2, kInf})));
  EXPECT_EQ(stats(parts.view({2, 2}).to_sparse_csr()), reference_stats(values({1, -2, kInf})));
  EXPECT_EQ(stats(at::_nested_tensor_from_tensor_list({parts.slice(0, 0, 1), parts.slice(0, 1)})),
            reference_stats(parts));
}

TEST_P(Tensors, RawBuffersAreScannedAndRecorded) {
  const at::Tensor x = values({1, kInf, 0, -3});
  const Buffer buffer{x.const_data_ptr(), at::kHalf, 4, x.is_cuda() ? x.device().index() : -1};
  EXPECT_EQ(stats(buffer), reference_stats(x));
  Watch watch;
  watch.record("engine output", buffer);
  EXPECT_THAT(watch.finish(), Found(Kind::bad_input, "engine output"));
  Watch healthy;
  healthy.record("first element", Buffer{buffer.data, at::kHalf, 1, buffer.device});
  EXPECT_THAT(healthy.finish(), IsOk());
}

TEST(Stats, RefusesWhatItCannotRead) {
  EXPECT_THAT([] { stats(at::Tensor()); }, Refused("undefined"));
  EXPECT_THAT([] { stats(at::ones({2}, at::kLong)); }, Refused("Long"));
  EXPECT_THAT([] { stats(at::ones({2}, at::kMeta)); }, Refused("meta"));
  EXPECT_THAT([] { stats(Buffer{nullptr, at::kHalf, 1}); }, Refused("null"));
  EXPECT_THAT([] { stats(Buffer{nullptr, at::kHalf, -1}); }, Refused("count"));
  const at::Tensor x = filled(1);
  EXPECT_THROW(stats(Buffer{x.const_data_ptr(), at::kHalf, 1, 100}), Error);
  x.storage().set_nbytes(2);
  EXPECT_THAT([&] { stats(x); }, Refused("shrunk"));
}

}  // namespace
}  // namespace halfwatch
