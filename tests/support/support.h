#pragma once

#include <ATen/ATen.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <string>
#include <thread>

#include "scan/backend.h"
#include "support/reference.h"

namespace halfwatch {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;

inline constexpr double kInf = std::numeric_limits<double>::infinity();

inline auto Found(Kind kind, const std::string& op) { return AllOf(FirstKind(kind), FirstOp(op)); }

template <class Matcher>
auto Refused(const Matcher& message) {
  return ::testing::ThrowsMessage<Error>(HasSubstr(message));
}

inline at::Tensor filled(double value, at::IntArrayRef shape = {4, 8},
                         at::ScalarType dtype = at::kHalf) {
  return at::full(shape, value, dtype);
}

inline at::Tensor rms_norm(const at::Tensor& x) {
  return x * (x.pow(2).mean(-1, true) + 1e-6).rsqrt();
}

inline bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  return a.scalar_type() == b.scalar_type() &&
         a.contiguous().view(at::kByte).equal(b.contiguous().view(at::kByte));
}

inline Stats reference_stats(const at::Tensor& tensor) {
  const at::Tensor values = tensor.cpu().to(at::kDouble).contiguous();
  Stats stats;
  for (const double x : std::span(values.const_data_ptr<double>(), values.numel()))
    add_to_reference(stats, x);
  return stats;
}

inline void on_threads(int count, const std::function<void(int)>& fn) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(fn, i);
}

/// A new folder for one test.
struct Folder {
  Folder() { std::filesystem::create_directories(path); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() { std::filesystem::remove_all(path); }

  std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("halfwatch-test-" + std::to_string(getpid()));
};

/// Skips without a GPU, or fails if HALFWATCH_REQUIRE_GPU is set.
inline void require_gpu() {
  if (detail::backend::why_not(at::kCUDA) == nullptr && at::hasCUDA()) return;
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (std::getenv("HALFWATCH_REQUIRE_GPU") != nullptr) FAIL() << "no GPU";
  GTEST_SKIP() << "no GPU";
}

/// Runs a test on the CPU, on the CPU with statistics as late as a GPU's, and on a GPU.
class OnEveryScanner : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "gpu") require_gpu();
    detail::delay_scans(GetParam() == "late" ? 2 : 0);
  }
  void TearDown() override { detail::delay_scans(0); }

  static at::Device device() { return GetParam() == "gpu" ? at::kCUDA : at::kCPU; }
  static at::Tensor full(double value, at::IntArrayRef shape = {4, 8},
                         at::ScalarType dtype = at::kHalf) {
    return filled(value, shape, dtype).to(device());
  }
  static at::Tensor values(at::ArrayRef<double> list, at::ScalarType dtype = at::kHalf) {
    return at::tensor(list).to(dtype).to(device());
  }
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define ON_EVERY_SCANNER(suite)                                                      \
  using suite = OnEveryScanner;                                                      \
  INSTANTIATE_TEST_SUITE_P(Scanners, suite, ::testing::Values("cpu", "late", "gpu"), \
                           [](const auto& info) { return info.param; })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace halfwatch
