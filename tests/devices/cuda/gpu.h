#pragma once

// For what only a GPU, or an emulated one, can show. The suites in tests/cpp run there as
// ".../gpu".

#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime_api.h>

#include <future>

#include "support/support.h"

namespace halfwatch {

class Gpu : public ::testing::Test {
 protected:
  void SetUp() override { require_gpu(); }

  static at::Tensor there(const at::Tensor& tensor, at::ScalarType dtype = at::kHalf) {
    return tensor.to(dtype).to(at::kCUDA);
  }
  static at::Tensor full(double value, int device = 0) {
    return filled(value).to(at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(device)));
  }
};

class GpuDeathTest : public Gpu {
 protected:
  /// Runs the checks in a new process, where they may lose the device.
  static void alone(const std::function<void()>& checks) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const auto child = [&] {
      checks();
      const auto& result = *::testing::UnitTest::GetInstance()->current_test_info()->result();
      for (int i = 0; i < result.total_part_count(); ++i) std::cerr << result.GetTestPartResult(i);
      std::_Exit(HasFailure() ? 1 : 0);
    };
    EXPECT_EXIT(child(), ::testing::ExitedWithCode(0), "");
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

/// Healthy layers that give a watch something to think about.
class Layers {
 public:
  static constexpr int64_t kTokens = 96;
  static constexpr int64_t kWidth = 32;

  /// Attention under a part of a causal mask.
  [[nodiscard]] at::Tensor attend(const at::Tensor& x, const at::Tensor& mask) const {
    const at::Tensor scores = at::linear(x, weight_).matmul(x.t()) * 0.5;
    const at::Tensor masked = scores + mask.slice(0, 0, kTokens).slice(1, 0, kTokens);
    return at::layer_norm(x + masked.softmax(-1, at::kFloat).to(at::kHalf).matmul(x), {kWidth});
  }

  /// A linear layer in fp8, which flushes the smallest inputs.
  [[nodiscard]] at::Tensor in_fp8(const at::Tensor& x) const {
    const at::Tensor product =
        at::_scaled_mm(x.to(at::kFloat8_e4m3fn), narrow_weight_.t(), one_, one_, {}, {}, at::kHalf);
    return at::layer_norm(x + product, {kWidth});
  }

  static at::Tensor causal_mask(double hidden) {
    return at::full({2 * kTokens, 2 * kTokens}, hidden, at::kHalf).triu(1).to(at::kCUDA);
  }

  at::Tensor input = (at::manual_seed(0), at::randn({kTokens, kWidth}).to(at::kCUDA, at::kHalf));

 private:
  at::Tensor weight_ = (at::randn({kWidth, kWidth}) / 3).to(at::kCUDA, at::kHalf);
  at::Tensor narrow_weight_ = weight_.to(at::kFloat8_e4m3fn);
  at::Tensor one_ = at::ones({}).to(at::kCUDA);
};

}  // namespace halfwatch
