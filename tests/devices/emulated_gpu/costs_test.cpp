// What a watch asks of a GPU, counted.

#include "../cuda/gpu.h"
#include "machine.h"

namespace halfwatch {
namespace {

using EmulatedCosts = Gpu;

/// The waits that 32 more layers add.
int64_t waits_of(const at::Tensor& input, const std::function<at::Tensor(at::Tensor)>& layer) {
  const auto waits = [&](int layers) {
    const int64_t before = emulated::waits();
    Watch watch;
    at::Tensor x = input;
    for (int i = 0; i < layers; ++i) x = layer(x);
    EXPECT_THAT(watch.finish(), IsOk());
    return emulated::waits() - before;
  };
  return waits(48) - waits(16);
}

TEST_F(EmulatedCosts, MasksMakeTheHostWaitInNoLayer) {
  const Layers layers;
  for (const double hidden : {-kInf, -65504.0}) {
    const at::Tensor mask = Layers::causal_mask(hidden);
    EXPECT_LE(waits_of(layers.input, [&](const at::Tensor& x) { return layers.attend(x, mask); }),
              2)
        << hidden;
  }
}

TEST_F(EmulatedCosts, Fp8CastsMakeTheHostWaitInNoLayer) {
  const Layers layers;
  EXPECT_LE(waits_of(layers.input, [&](const at::Tensor& x) { return layers.in_fp8(x); }), 2);
}

/// The report, once it is clear that the watch has copied next to nothing of `large` to the host.
Report judged_on_the_device(const at::Tensor& large, const std::function<at::Tensor()>& work) {
  const int64_t before = emulated::bytes_to_host();
  Watch watch;
  const at::Tensor result = work();
  const Report report = watch.finish();
  EXPECT_LE(emulated::bytes_to_host() - before, large.nbytes() / 16);
  return report;
}

TEST_F(EmulatedCosts, DenseOverflowsAreReplayedOnTheDevice) {
  const at::Tensor x = there(at::full({512, 512}, 300));
  EXPECT_THAT(judged_on_the_device(x, [&] { return (x * x + 1).tanh(); }), IsOk());
  const Report report = judged_on_the_device(x, [&] { return (x * x * 1e-5).tanh(); });
  ASSERT_FALSE(report.findings().empty());
  EXPECT_EQ(report.findings()[0].op, "aten::mul");
  EXPECT_EQ(report.findings()[0].evidence, "replay");
}

TEST_F(EmulatedCosts, DenseFlushesAreReplayedOnTheDevice) {
  at::manual_seed(0);
  const at::Tensor logits = there(at::randn({16, 20000}) * 4);
  EXPECT_THAT(judged_on_the_device(logits, [&] { return logits.softmax(-1).cumsum(-1).le(0.05); }),
              IsOk());
  const at::Tensor gradient = there(at::randn({16, 20000}) * 1e-6, at::kFloat);
  const at::Tensor weight = there(at::randn({20000, 64}), at::kFloat);
  const auto product = [&] { return gradient.to(at::kHalf).to(at::kFloat).mm(weight); };
  gradient.select(1, 0).fill_(1e-2);
  EXPECT_THAT(judged_on_the_device(gradient, product), IsOk());
}

TEST_F(EmulatedCosts, WritingATokenScansTheTokenAndNotTheCache) {
  at::Tensor cache = there(at::zeros({2, 20000, 16}));
  const at::Tensor token = there(at::ones({2, 1, 16}));
  const at::Tensor places = at::arange(8).to(at::kCUDA);
  const std::vector<std::function<void(const at::Tensor&, int64_t)>> writes{
      [&](const at::Tensor& place, int64_t) { cache.index_copy_(1, place, token); },
      [&](const at::Tensor& place, int64_t) {
        cache.index_put_({at::indexing::Slice(), place}, token);
      },
      [&](const at::Tensor& place, int64_t) {
        cache.scatter_(1, place.expand(token.sizes()), token);
      },
      [&](const at::Tensor&, int64_t at) { cache.narrow(1, at, 1).copy_(token); }};
  for (const auto& write : writes) {
    const int64_t before = emulated::elements_scanned();
    Watch watch;
    for (int64_t i = 0; i < 8; ++i) write(places.narrow(0, i, 1), i);
    EXPECT_THAT(watch.finish(), IsOk());
    EXPECT_LE(emulated::elements_scanned() - before, 2 * 8 * token.numel());
  }
}

}  // namespace
}  // namespace halfwatch
