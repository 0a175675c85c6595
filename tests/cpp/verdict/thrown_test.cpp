#include <ATen/autocast_mode.h>

#include "support/support.h"

namespace halfwatch {
namespace {

Report failing(const std::function<void()>& fn) {
  Watch watch;
  const Scope scope("attention");
  EXPECT_THROW(fn(), std::exception);
  return watch.finish();
}

TEST(Thrown, AScalarThatAutocastMadeTooLarge) {
  const at::Tensor q = filled(1, {4, 4}, at::kFloat);
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const Report report = failing([&] {
    static_cast<void>((q.matmul(q) / 2).masked_fill(q > 0, std::numeric_limits<float>::lowest()));
  });
  at::autocast::set_autocast_enabled(at::kCPU, false);
  ASSERT_THAT(report,
              AllOf(Found(Kind::scalar_overflow, "aten::masked_fill"), FirstScope("attention")));
  EXPECT_EQ(report.findings()[0].reason,
            "the scalar -3.4028235e+38 is past the bf16 limit of 3.3895314e+38; aten::matmul (op "
            "1) made the tensor bf16");
  EXPECT_THAT(report.findings()[0].remedy, HasSubstr("finfo"));
}

TEST(Thrown, AnOpWithNoHalfKernel) {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    const at::Tensor x = at::eye(4, dtype);
    EXPECT_THAT(failing([&] { at::linalg_cholesky(x); }),
                Found(Kind::unsupported_dtype, "aten::linalg_cholesky"));
    EXPECT_THAT(failing([&] { at::linalg_inv(x); }),
                Found(Kind::unsupported_dtype, "aten::linalg_inv"));
  }
  EXPECT_THAT(failing([] { at::fft_rfft(filled(1, {12}, at::kBFloat16)); }),
              Found(Kind::unsupported_dtype, "aten::fft_rfft"));
}

TEST(Thrown, SampleWeightsOfAnotherDtype) {
  const at::Tensor table = filled(1);
  const Report report = failing([&] {
    const at::Tensor weights = at::ones({2}) * 2;
    at::embedding_bag(table, at::arange(2), at::zeros({1}, at::kLong), false, 0, false, weights,
                      false);
  });
  ASSERT_THAT(report, Found(Kind::dtype_mismatch, "aten::embedding_bag"));
  EXPECT_EQ(report.findings()[0].reason,
            "operand 'per_sample_weights' is fp32, from aten::mul (op 2), but 'weight' is fp16");
}

TEST(Thrown, AnInputThatWasNotConvertedWithItsModel) {
  const Report report = failing([] { at::linear(filled(1, {4, 8}, at::kFloat), filled(1)); });
  ASSERT_THAT(report, Found(Kind::dtype_mismatch, "aten::linear"));
  EXPECT_THAT(report.findings()[0].remedy, HasSubstr("convert 'input' to fp16"));
}

TEST(Thrown, OtherExceptionsAreNotMisfiled) {
  const at::Tensor half = filled(1);
  const std::vector<std::function<void()>> mistakes = {
      [&] { static_cast<void>(half.mm(half)); },
      [&] { static_cast<void>(half + filled(1, {3}, at::kFloat)); },
      [&] { at::embedding(half, half); },
      [&] { static_cast<void>(half.masked_fill(filled(1, {4, 8}, at::kFloat), -1)); },
      [&] { static_cast<void>(half.bitwise_not()); },
      [&] { at::zeros({2}, at::kByte).fill_(300.5); },
      [&] { at::linalg_cholesky(at::zeros({2, 2})); },
  };
  for (const auto& mistake : mistakes) {
    const Report report = failing(mistake);
    EXPECT_THAT(report.findings(), IsEmpty());
    EXPECT_THAT(report.warnings(), ElementsAre(HasSubstr("threw")));
  }
}

TEST(Thrown, TheOverflowBehindAnExceptionIsStillFound) {
  EXPECT_THAT(failing([] { filled(300).pow(2).softmax(-1).multinomial(1); }),
              Found(Kind::overflow, "aten::pow"));
}

TEST(Thrown, TheLastReportOfThisThreadHasTheDiagnosis) {
  const auto sample = [] { return filled(300).pow(2).softmax(-1).multinomial(1); };
  std::thread([&] {
    EXPECT_EQ(last_report().counts().ops, 0);
    EXPECT_THROW(run(sample, {.label = "run"}), c10::Error);
    EXPECT_THAT(last_report(), Found(Kind::overflow, "aten::pow"));
    EXPECT_THROW(compare(sample, {.label = "compare"}), c10::Error);
    run([] { filled(1); });
    EXPECT_EQ(last_report().label(), "compare");
    EXPECT_THROW(forecast(sample), c10::Error);
    EXPECT_EQ(last_report().target(), "fp16");
  }).join();
}

}  // namespace
}  // namespace halfwatch
