// What only a GPU can show. The suites in tests/cpp also run on one, as ".../gpu".

#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>

#include <future>

#include "../cpp/support.h"

namespace halfwatch {
namespace {

class Gpu : public ::testing::Test {
 protected:
  void SetUp() override { require_gpu(); }
  static at::Tensor full(double value, int device = 0) {
    return filled(value).to(at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(device)));
  }
};

/// Holds a stream up until it is destroyed, or for ten seconds if the host waits for that stream.
class Roadblock {
 public:
  explicit Roadblock(cudaStream_t stream) : stream_(stream) {
    const auto wait = [](void* self) {
      static_cast<Roadblock*>(self)->lifted_.wait_for(std::chrono::seconds(10));
    };
    EXPECT_EQ(cudaLaunchHostFunc(stream, wait, this), cudaSuccess);
  }
  Roadblock(const Roadblock&) = delete;
  Roadblock& operator=(const Roadblock&) = delete;
  ~Roadblock() {
    lift_.set_value();
    EXPECT_EQ(cudaStreamSynchronize(stream_), cudaSuccess);
  }

 private:
  cudaStream_t stream_;
  std::promise<void> lift_;
  std::future<void> lifted_ = lift_.get_future();
};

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

TEST_F(Gpu, CpuOpsWaitTheirTurnBehindGpuOps) {
  const at::Tensor big = full(300);
  EXPECT_THAT(run([&] { return (big * big).cpu().sum(-1).rsqrt(); }).report,
              Found(Kind::overflow, "aten::mul"));
}

}  // namespace
}  // namespace halfwatch
