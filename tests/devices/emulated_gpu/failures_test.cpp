// What takes a second device, a failing call or a particular cuBLAS kernel to show.

#include <c10/util/ScopeExit.h>

#include "../cuda/gpu.h"
#include "machine.h"

namespace halfwatch {
namespace {

using Emulated = Gpu;
using EmulatedDeathTest = GpuDeathTest;

TEST_F(EmulatedDeathTest, AWatchOnDeviceOneMakesNoContextOnDeviceZero) {
  alone([] {
    const at::Tensor x = full(300, 1);
    EXPECT_EQ(stats(Buffer{x.data_ptr(), at::kHalf, x.numel(), 1}).max, 300);
    const auto forward = [&] { return rms_norm(x.clone().mul_(2)); };
    EXPECT_THAT(run(forward).report, Found(Kind::overflow, "aten::pow"));
    EXPECT_TRUE(emulated::has_context(1));
    EXPECT_FALSE(emulated::has_context(0));
  });
}

TEST_F(Emulated, NoFailedCallReachesTheProgramOrGivesAWrongReport) {
  const at::Tensor x = full(300);
  const auto forward = [&] {
    for (int i = 0; i < 100; ++i) static_cast<void>(x + i);
    return rms_norm(x);
  };
  for (const char* call :
       {"launch_scan", "cudaStreamIsCapturing", "cudaEventRecord", "cudaStreamWaitEvent",
        "cudaMemcpyAsync", "cudaMemsetAsync", "cudaEventQuery", "cudaEventSynchronize"}) {
    for (const int successes : {0, 1, 2}) {
      SCOPED_TRACE(std::string(call) + " after " + std::to_string(successes));
      emulated::inject(call, cudaErrorInvalidValue, successes);
      const auto [result, report] = run(forward);
      ASSERT_FALSE(emulated::cancel_injection());
      EXPECT_TRUE(result.equal(forward()));
      EXPECT_THAT(report, Not(IsOk()));
      for (const OpRecord& op : report.ops()) {
        if (op.index > 100) break;
        EXPECT_EQ(op.outputs.at(0).stats, reference_stats(x + (op.index - 1)));
      }
      EXPECT_TRUE(report.counts().observed == 105 || !report.unobserved().empty());
      EXPECT_THAT(run([&] { return x + 1; }).report, IsOk());
    }
  }
}

TEST_F(EmulatedDeathTest, WithoutMemoryForSlotsOpsAreUnobserved) {
  for (const char* call : {"cudaMalloc", "cudaMallocHost"}) {
    alone([=] {
      const at::Tensor x = full(1);
      emulated::inject(call, cudaErrorMemoryAllocation);
      EXPECT_THAT(run([&] { return x + 1; }).report.unobserved(),
                  ElementsAre(Field(&Unobserved::reason, HasSubstr("out of memory"))));
      EXPECT_THAT(run([&] { return x + 1; }).report, IsOk());
    });
  }
}

TEST_F(Emulated, AMatmulThatOverflowsOnlyInItsSumsNamesTheSwitch) {
  at::globalContext().setAllowFP16AccumulationCuBLAS(true);
  const auto reset =
      c10::make_scope_exit([] { at::globalContext().setAllowFP16AccumulationCuBLAS(false); });
  const at::Tensor left = there(filled(200, {3, 4}));
  const auto remedy = [&](at::ArrayRef<double> column) {
    const at::Tensor right = there(at::tensor(column).view({4, 1}));
    const Report report = run([&] { return left.mm(right); }).report;
    EXPECT_THAT(report, Found(Kind::overflow, "aten::mm"));
    return report.findings().at(0).remedy;
  };
  EXPECT_THAT(remedy({200, 200, -200, -100}), HasSubstr("allow_fp16_accumulation"));
  EXPECT_THAT(remedy({400, -400, 1, 1}), HasSubstr("allow_fp16_accumulation"));  // NaN
  EXPECT_THAT(remedy({200, 200, 200, 100}), Not(HasSubstr("cuBLAS")));
}

}  // namespace
}  // namespace halfwatch
