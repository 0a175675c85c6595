// Built as a user's program is: -O2 -g, against the shared library.

#include <ATen/ops/full.h>
#include <dlfcn.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/gtest.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <ucontext.h>

namespace {

using ::testing::EndsWith;

int line = 0;
int calling_line = 0;

auto AtLine(int number) { return EndsWith("/lines_test.cpp:" + std::to_string(number)); }

at::Tensor filled(double value) { return at::full({4, 8}, value, at::kHalf); }

inline at::Tensor squared(const at::Tensor& x) { return line = __LINE__, x.pow(2); }

at::Tensor normed(const at::Tensor& x) {
  const at::Tensor squares = (calling_line = __LINE__, squared(x));
  return x * squares.mean(-1, true).rsqrt();
}

class Lines : public ::testing::TestWithParam<int> {
  void SetUp() override { halfwatch::detail::delay_scans(GetParam()); }
  void TearDown() override { halfwatch::detail::delay_scans(0); }
};
INSTANTIATE_TEST_SUITE_P(ScansDelayedBy, Lines, ::testing::Values(0, 16));

TEST_P(Lines, AnOverflowAndAnUnderflowHaveTheirOpsLineAndCallers) {
  for (const double value : {300.0, 1e-5}) {
    const int here = __LINE__ + 1;
    const halfwatch::Report report = halfwatch::run([&] { return normed(filled(value)); }).report;
    const halfwatch::Finding& finding = report.findings().at(0);
    EXPECT_THAT(finding.source, AtLine(line));
    EXPECT_THAT(finding.callers.at(0), AtLine(calling_line));
    EXPECT_THAT(finding.callers.at(1), AtLine(here));
    EXPECT_THAT(finding.callers, ::testing::Contains(AtLine(here)).Times(1));
    EXPECT_EQ(halfwatch::Report::from_json(report.to_json()).first()->callers, finding.callers);
  }
}

TEST_P(Lines, AStockModuleGetsTheLineThatCalledIt) {
  torch::nn::Linear linear(8, 8);
  linear->weight.detach().fill_(100);
  torch::nn::Sequential model(linear);
  model->to(at::kHalf);
  halfwatch::Watch watch;
  const at::Tensor direct = (line = __LINE__, linear(filled(300)));
  const halfwatch::Scope scope("other");
  const at::Tensor contained = (calling_line = __LINE__, model->forward(filled(300)));
  const halfwatch::Report report = watch.finish();
  EXPECT_THAT(report.findings().at(0).source, AtLine(line));
  EXPECT_THAT(report.findings().at(1).source, AtLine(calling_line));
}

TEST_P(Lines, AnOpThatThrowsAndARecordedTensorHaveTheirs) {
  const at::Tensor broken = filled(HUGE_VAL);
  halfwatch::Watch watch;
  EXPECT_ANY_THROW((line = __LINE__, filled(1).mm(filled(1).t().to(at::kFloat))));
  calling_line = __LINE__, watch.record("engine", broken);
  const halfwatch::Report report = watch.finish();
  EXPECT_THAT(report.findings().at(0).source, AtLine(line));
  EXPECT_THAT(report.findings().at(1).source, AtLine(calling_line));
}

TEST_P(Lines, ALibraryThatIsLoadedAfterTheFirstFindingHasLines) {
  ASSERT_TRUE(halfwatch::run([] { return squared(filled(300)); }).report.first());
  void* plugin = dlopen(HALFWATCH_PLUGIN, RTLD_NOW);
  ASSERT_NE(plugin, nullptr);
  const auto overflow = reinterpret_cast<float (*)(int*)>(dlsym(plugin, "overflow"));
  const halfwatch::Report report = halfwatch::run([&] { return overflow(&line); }).report;
  EXPECT_THAT(report.findings().at(0).source, EndsWith("/plugin.cpp:" + std::to_string(line)));
}

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
TEST_P(Lines, ACoroutinesOwnStackWillDo) {
  std::vector<char> stack(1 << 20);
  ucontext_t caller{};
  ucontext_t coroutine{};
  getcontext(&coroutine);
  coroutine.uc_stack = {stack.data(), 0, stack.size()};
  coroutine.uc_link = &caller;
  makecontext(&coroutine, [] { squared(filled(300)); }, 0);
  halfwatch::Watch watch;
  swapcontext(&caller, &coroutine);
  EXPECT_THAT(watch.finish().findings().at(0).source, AtLine(line));
}
#endif

TEST(Ending, AWatchThatIsStillOpenAtExitDoesNoHarm) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto leave_open = [] {
    static const halfwatch::Watch watch;
    std::atexit([] { squared(filled(3)); });
    std::exit(5);  // NOLINT(concurrency-mt-unsafe)
  };
  squared(filled(3));
  EXPECT_EXIT(leave_open(), ::testing::ExitedWithCode(5), "");
}

}  // namespace
