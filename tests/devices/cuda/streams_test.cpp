// Streams, devices and graphs.

#include <thread>

#include "gpu.h"
#include "torch_private/no_hook.h"

namespace halfwatch {
namespace {

TEST_F(Gpu, NoOpSynchronises) {
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard on(stream);
  const at::Tensor x = full(3);
  const auto forward = [&] {
    for (int i = 0; i < 20; ++i) rms_norm(x);
  };
  run(forward);  // loads the kernels and fills the caches, which may synchronise
  Watch watch;
  {
    const Roadblock roadblock(stream);
    forward();
    EXPECT_FALSE(stream.query());
  }
  const Report report = watch.finish();
  EXPECT_THAT(report, IsOk());
  EXPECT_EQ(report.counts().observed, 100);
}

TEST_F(Gpu, VerdictsDoNotWaitForTheProgramsStream) {
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard on(stream);
  const Layers layers;
  const at::Tensor mask = Layers::causal_mask(-65504);
  const at::Tensor big = full(300);
  const auto suspects = [&] {
    static_cast<void>(rms_norm(big));
    return layers.in_fp8(layers.attend(layers.input, mask));
  };
  const auto fill_batches = [&] {
    for (int i = 0; i < 200; ++i) static_cast<void>(big + 1);
  };
  run([&] { suspects(), fill_batches(); });
  int findings = 0;
  Watch watch({.callback = [&](const Finding&) { ++findings; }});
  suspects();
  for (int i = 0; i < 32; ++i) static_cast<void>(big + 1);
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);  // their statistics have arrived, unjudged
  {
    const Roadblock roadblock(stream);
    fill_batches();
    EXPECT_FALSE(stream.query());
    EXPECT_EQ(findings, 1);
  }
  EXPECT_THAT(watch.finish().findings(), ElementsAre(Field(&Finding::evidence, "replay")));
}

TEST_F(Gpu, AnOpIsReplayedFromWhatItsOwnStreamHeld) {
  const at::Tensor x = full(1);
  Watch watch;
  {
    const c10::cuda::CUDAStreamGuard on(c10::cuda::getStreamFromPool());
    x.mul_(300);
    x.mul_(x);
    x.rsqrt_();
  }
  const Report report = watch.finish();
  ASSERT_THAT(report, Found(Kind::overflow, "aten::mul_"));
  EXPECT_EQ(report.first()->true_max, 90000);
}

TEST_F(Gpu, ABufferIsReadOnItsStreamWhichMayThenBeDestroyed) {
  const at::Tensor x = full(1);
  cudaStream_t stream = nullptr;
  ASSERT_EQ(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), cudaSuccess);
  const auto engine_writes = [&](double value) {
    const c10::cuda::CUDAStreamGuard on(c10::cuda::getStreamFromExternal(stream, 0));
    detail::unwatched([&] { x[0].slice(0, 0, 3).fill_(value); });
  };
  Watch watch;
  engine_writes(std::nan(""));
  watch.record("engine", Buffer{x.data_ptr(), at::kHalf, x.numel(), 0, stream});
  engine_writes(0);
  ASSERT_EQ(cudaStreamDestroy(stream), cudaSuccess);
  const Report report = watch.finish();
  ASSERT_THAT(report, Found(Kind::bad_input, "engine"));
  EXPECT_EQ(report.ops().at(0).outputs.at(0).stats.value().nan, 3);
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
}

TEST_F(Gpu, ThreadsWatchAtOnce) {
  std::vector<std::jthread> threads;
  for (const double value : {2, 300, 3, 400}) {
    threads.emplace_back([value, x = full(value)] {
      const c10::cuda::CUDAStreamGuard on(c10::cuda::getStreamFromPool());
      for (int i = 0; i < 20; ++i) {
        const Report report = run([&] { return rms_norm(x); }).report;
        EXPECT_EQ(report.ok() ? std::nullopt : report.first()->true_max,
                  value > 256 ? std::optional(value * value) : std::nullopt);
      }
    });
  }
}

TEST_F(Gpu, EveryStreamAndDeviceKeepsItsPlaceInOpOrder) {
  std::vector<std::pair<c10::cuda::CUDAStream, at::Tensor>> lanes;
  for (c10::DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
    for (int i = 0; i < 3; ++i)
      lanes.emplace_back(c10::cuda::getStreamFromPool(false, device), full(1, device));
  }
  constexpr int kOps = 5000;  // more than the pool has slots
  Watch watch;
  for (int i = 0; i < kOps; ++i) {
    const auto& [stream, x] = lanes[i % lanes.size()];
    const c10::cuda::CUDAStreamGuard on(stream);
    static_cast<void>(x * (1 + i % 1000));
  }
  const Report report = watch.finish();
  EXPECT_THAT(report, IsOk());
  ASSERT_THAT(report.ops(), SizeIs(kOps));
  for (int i = 0; i < kOps; ++i)
    ASSERT_EQ(report.ops()[i].outputs.at(0).stats.value().max, 1 + i % 1000);
}

TEST_F(Gpu, GraphCaptureWorksAndIsReportedAsUnobserved) {
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard on(stream);
  const at::Tensor x = full(1);
  x.mul_(1);
  Watch watch;
  x.mul_(1);  // its scan is still pending when the capture begins
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  x.mul_(2);
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  const Report report = watch.finish();
  EXPECT_THAT(report, Not(IsOk()));
  EXPECT_THAT(report.unobserved(),
              ElementsAre(Field(&Unobserved::reason, HasSubstr("CUDA graph"))));
  size_t nodes = 0;
  ASSERT_EQ(cudaGraphGetNodes(graph, nullptr, &nodes), cudaSuccess);
  EXPECT_EQ(nodes, 1);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
}

TEST_F(Gpu, AWatchLeavesAnotherThreadsCaptureAlone) {
  const at::Tensor x = full(300);
  const auto watched = [&, own = c10::cuda::getStreamFromPool()] {
    const c10::cuda::CUDAStreamGuard on(own);
    EXPECT_THAT(run([&] { return rms_norm(x); }).report, Found(Kind::overflow, "aten::pow"));
  };
  watched();  // the ops themselves must not need cudaMalloc
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  std::thread(watched).join();
  cudaGraph_t graph = nullptr;
  ASSERT_EQ(cudaStreamEndCapture(stream, &graph), cudaSuccess);
  EXPECT_EQ(cudaGraphDestroy(graph), cudaSuccess);
}

TEST_F(Gpu, CpuOpsWaitTheirTurnBehindGpuOps) {
  const at::Tensor big = full(300);
  EXPECT_THAT(run([&] { return (big * big).cpu().sum(-1).rsqrt(); }).report,
              Found(Kind::overflow, "aten::mul"));
}

}  // namespace
}  // namespace halfwatch
