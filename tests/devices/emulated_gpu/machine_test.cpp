// The emulation must catch what it is there to catch.

#include <gtest/gtest-spi.h>

#include "../cuda/gpu.h"
#include "machine.h"

namespace halfwatch {
namespace {

using Emulation = Gpu;
using EmulationDeathTest = GpuDeathTest;

TEST_F(Emulation, StreamsThatAreNotOrderedRace) {
  const at::Tensor x = full(1);
  x.add_(1);
  const c10::cuda::CUDAStreamGuard on(c10::cuda::getStreamFromPool());
  EXPECT_NONFATAL_FAILURE(static_cast<void>(x + 1), "race");
  ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  EXPECT_EQ((x + 1).sum().item<double>(), 96);
}

TEST_F(Emulation, MemoryMustOutliveItsUseOnAnotherStream) {
  at::Tensor x = full(1);
  const c10::cuda::CUDAStreamGuard on(c10::cuda::getStreamFromPool());
  x.add_(1);
  EXPECT_NONFATAL_FAILURE(x.reset(), "freed");
}

TEST_F(Emulation, ACopyArrivesOnlyWhenItIsWaitedFor) {
  const at::Tensor host = full(1).to(at::kCPU, at::kHalf, /*non_blocking=*/true);
  EXPECT_EQ(stats(host).nan, 32);
  c10::cuda::getCurrentCUDAStream().synchronize();
  EXPECT_EQ(stats(host).max, 1);
}

TEST_F(Emulation, AWaitOnAnyStreamInvalidatesACapture) {
  const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  ASSERT_EQ(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaErrorStreamCaptureUnsupported);
  cudaGraph_t graph = nullptr;
  EXPECT_EQ(cudaStreamEndCapture(stream, &graph), cudaErrorStreamCaptureInvalidated);
}

TEST_F(EmulationDeathTest, TheHostCannotReadADevicesMemory) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(std::cerr << *full(1).const_data_ptr<at::Half>(), "");
}

}  // namespace
}  // namespace halfwatch
