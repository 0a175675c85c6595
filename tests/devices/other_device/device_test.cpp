#include "support/support.h"

namespace halfwatch {
namespace {

at::Tensor there(double value) { return filled(value).to(at::Device(at::kPrivateUse1, 0)); }

TEST(OtherDevice, IsScanned) {
  const at::Tensor x = there(-3);
  EXPECT_EQ(stats(x), reference_stats(x));
  EXPECT_EQ(stats(Buffer{x.const_data_ptr(), at::kHalf, x.numel(), /*device=*/0}), stats(x));
}

TEST(OtherDevice, AHealthyRunIsOkAndUnchanged) {
  const at::Tensor x = there(3);
  const auto [output, report] = run([&] { return rms_norm(x); });
  EXPECT_THAT(report, IsOk());
  EXPECT_EQ(report.counts().observed, 5);
  EXPECT_TRUE(same_bits(output.cpu(), rms_norm(x).cpu()));
}

TEST(OtherDevice, AnOverflowIsReplayed) {
  const at::Tensor x = there(300);
  const Report report = run([&] { return rms_norm(x * 1); }).report;
  ASSERT_THAT(report, Found(Kind::overflow, "pow"));
  EXPECT_EQ(report.findings()[0].evidence, "replay");
  EXPECT_EQ(report.findings()[0].true_max, 90000);
}

TEST(OtherDevice, AnOperandIsKeptFromAnOpInPlace) {
  const at::Tensor x = there(300);
  const Report report = run([&] { return (x * 1).pow_(2).mul_(0.5); }).report;
  ASSERT_THAT(report, Found(Kind::overflow, "pow"));
  EXPECT_EQ(report.findings()[0].true_max, 90000);
}

}  // namespace
}  // namespace halfwatch
