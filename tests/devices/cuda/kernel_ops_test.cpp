// Ops that work otherwise on a GPU than on the CPU.

#include "gpu.h"

namespace halfwatch {
namespace {

TEST_F(Gpu, ACopyToTheHostIsNotReadBeforeItHasArrived) {
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard on(stream);
  const at::Tensor x = full(300);
  const at::Tensor host = at::full({4, 8}, std::nan(""), at::dtype(at::kHalf).pinned_memory(true));
  const auto send = [&] { host.copy_(x + 1, /*non_blocking=*/true); };
  run(send);
  stream.synchronize();
  host.fill_(std::nan(""));
  Watch watch;
  {
    const Roadblock roadblock(stream);
    send();
    EXPECT_FALSE(stream.query());
  }
  const Report report = watch.finish();
  EXPECT_THAT(report, IsOk());
  EXPECT_EQ(report.ops().back().outputs.at(0).stats, reference_stats(x + 1));
}

TEST_F(Gpu, AFaultIsFollowedThroughACopyThatIsOnItsWay) {
  const at::Tensor x = full(300);
  const auto sent = [](const at::Tensor& tensor) {
    return tensor.to(at::kCPU, at::kHalf, /*non_blocking=*/true);
  };
  const Report report = run([&] { return sent(x * x); }).report;
  EXPECT_THAT(report, Found(Kind::overflow, "aten::mul"));
  EXPECT_THAT(report.findings(), SizeIs(1));
  EXPECT_THAT(run([&] { return sent(x.to(at::kFloat) * x); }).report,
              Found(Kind::overflow, "aten::to"));
  EXPECT_THAT(run([&] { return sent(x); }).report, IsOk());
}

/// With a number of queries for which logsumexp is padded.
Report attention_step(double value, double gradient, double sharpness = 1) {
  at::manual_seed(0);
  const auto leaf = [](const at::Tensor& tensor) {
    return tensor.to(at::kCUDA, at::kHalf).requires_grad_();
  };
  const at::Tensor query = leaf(at::randn({1, 2, 13, 16}) * sharpness);
  const at::Tensor key = leaf(at::randn({1, 2, 13, 16}));
  const at::Tensor values = leaf(at::randn({1, 2, 13, 16}) * value);
  const at::Tensor seed = filled(gradient, {1, 2, 13, 16}).to(at::kCUDA);
  return run([&] {
           const auto results = at::_scaled_dot_product_efficient_attention(
               query, key, values, {}, /*compute_log_sumexp=*/true, 0, /*is_causal=*/true);
           std::get<0>(results).backward(seed);
           return std::vector{query.grad(), key.grad(), values.grad()};
         })
      .report;
}

TEST_F(Gpu, ThePaddingOfFusedAttentionRaisesNoAlarm) {
  for (const double sharpness : {1, 20}) {
    const Report report = attention_step(1, 1, sharpness);
    EXPECT_THAT(report, IsOk());
    EXPECT_THAT(report.notes(), IsEmpty());
    EXPECT_THAT(report.ops(), Contains(Field(&OpRecord::op, HasSubstr("attention_backward"))));
  }
}

TEST_F(Gpu, AnOverflowInFusedAttentionsGradientIsItsOwn) {
  const Report report = attention_step(1e-3, 40000);
  ASSERT_THAT(report,
              Found(Kind::overflow, "aten::_scaled_dot_product_efficient_attention_backward"));
  EXPECT_EQ(report.first()->evidence, "replay");
}

/// The op that asserts may throw already, or else the copy that waits for it does.
void expect_device_lost(const std::function<at::Tensor()>& asserting) {
  EXPECT_THAT([&] { asserting().cpu(); },
              ::testing::ThrowsMessage<c10::Error>(HasSubstr("device-side assert")));
}

TEST_F(GpuDeathTest, AFindingSurvivesTheAssertInMultinomial) {
  alone([] {
    const at::Tensor x = full(300);
    Watch watch;
    expect_device_lost([&] { return (x * x).softmax(-1).multinomial(1); });
    const Report report = watch.finish();
    ASSERT_THAT(report, Found(Kind::overflow, "aten::mul"));
    EXPECT_EQ(report.first()->true_max, 90000);
  });
}

TEST_F(GpuDeathTest, WhatHasArrivedSurvivesAnyOtherAssert) {
  alone([] {
    const at::Tensor x = full(300);
    const at::Tensor beyond = at::tensor({99}).to(at::kCUDA);
    Watch watch;
    const at::Tensor square = x * x;
    static_cast<void>(square.sub(square));
    for (int i = 0; i < 40; ++i) static_cast<void>(x + 1);
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
    expect_device_lost([&] { return x.index_select(0, beyond); });
    const Report report = watch.finish();
    EXPECT_THAT(report, Found(Kind::overflow, "aten::mul"));
    EXPECT_THAT(report.unobserved(), Contains(Field(&Unobserved::reason, HasSubstr("assert"))));
  });
}

}  // namespace
}  // namespace halfwatch
