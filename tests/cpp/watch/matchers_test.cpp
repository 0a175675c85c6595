#include <gtest/gtest-spi.h>

#include "support/support.h"

namespace halfwatch {
namespace {

TEST(Macros, PassOnExpressionsAndStatements) {
  const at::Tensor x = filled(3);
  at::Tensor y;
  EXPECT_NO_OVERFLOW(x * x);
  ASSERT_NO_OVERFLOW(y = at::cat({x, x}, 0)) << "streams like any assertion";
  EXPECT_NO_OVERFLOW({ y = y + 1; });
  EXPECT_EQ(stats(y).max, 4);
}

TEST(Macros, FailWithTheReport) {
  EXPECT_NONFATAL_FAILURE(EXPECT_NO_OVERFLOW(filled(300) * filled(300)),
                          "fp16 overflow in aten::mul");
  EXPECT_FATAL_FAILURE(ASSERT_NO_OVERFLOW(rms_norm(filled(300))), "compute pow .. rsqrt in fp32");
  EXPECT_NONFATAL_FAILURE(EXPECT_NO_OVERFLOW(std::this_thread::yield()),
                          "no floating-point op was observed");
}

TEST(Macros, ExplainAnExceptionAndPassItOn) {
  bool thrown = false;
  const auto check = [&] {
    try {
      EXPECT_NO_OVERFLOW(filled(1).mm(filled(1, {8, 2}, at::kFloat)));
    } catch (const c10::Error&) {
      thrown = true;
    }
  };
  EXPECT_NONFATAL_FAILURE(check(), "convert 'mat2' to fp16");
  EXPECT_TRUE(thrown);
}

TEST(Matchers, FailWhenTheyShould) {
  const Report healthy = run([] { return filled(1); }).report;
  const Report broken = run([] {
                          const Scope scope("encoder.norm");
                          return rms_norm(filled(300));
                        }).report;
  EXPECT_THAT(healthy, IsOk());
  EXPECT_THAT(broken, AllOf(FirstKind(Kind::overflow), FirstOp("aten::pow"),
                            FirstScope(::testing::EndsWith("norm"))));
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(broken, IsOk()), "overflow in aten::pow");
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(broken, FirstKind(Kind::nan)), "kind");
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(broken, FirstOp("aten::mul")), "aten::mul");
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(broken, FirstScope("decoder")), "decoder");
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(healthy, FirstOp("aten::pow")), "ok");
}

}  // namespace
}  // namespace halfwatch
