// The host's own loops in dense replays, against LibTorch's ops.

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "shadow/each.h"
#include "shadow/elements.h"
#include "shadow/few_rows.h"
#include "shadow/marks.h"

namespace halfwatch::detail {
namespace {

TEST(FewRows, AddsAProductOfAnyShapeToTheColumnsAskedFor) {
  at::manual_seed(0);
  for (const bool transposed : {false, true}) {
    for (const auto& [rows, depth, columns] :
         {std::array<int64_t, 3>{1, 1, 3}, {2, 64, 32}, {5, 131, 77}, {3, 7, 130}}) {
      const at::Tensor left = at::randn({rows, depth + 3}, at::kDouble).narrow(1, 1, depth);
      const at::Tensor weight = transposed ? at::randn({columns, depth + 2}).narrow(1, 2, depth).t()
                                           : at::randn({depth, columns + 2}).narrow(1, 2, columns);
      const at::Tensor sums = at::randn({rows, columns}, at::kDouble);
      const at::Tensor expected = sums.clone();
      expected.slice(1, 1, -1).addmm_(left, weight.slice(1, 1, -1).to(at::kDouble));
      add_few_rows({{sums.mutable_data_ptr<double>(), columns},
                    {left.const_data_ptr<double>(), left.stride(0)},
                    {weight.const_data_ptr<float>(), weight.stride(transposed ? 1 : 0)},
                    transposed,
                    rows,
                    depth},
                   1, columns - 1);
      EXPECT_TRUE(sums.allclose(expected, 0, 1e-12)) << rows << " " << transposed;
    }
  }
}

TEST(Each, GivesOnTheHostWhatTheFormulaGivesForTensors) {
  const auto formula = [](const auto& a, const auto& b) {
    return where((abs(a - b) * 0.5 <= b) | ((a != b) & (a < 0.0)), at_most(a, 1.0), b + 2.0);
  };
  at::manual_seed(0);
  const at::Tensor a = at::randn({301, 257}, at::kDouble);
  a[0].narrow(0, 0, 4).copy_(at::tensor({HUGE_VAL, -HUGE_VAL, std::nan(""), -0.0}));
  const at::Tensor b = at::randn({257, 301}, at::kDouble).t();
  for (const at::Tensor& other : {b.contiguous(), b, b.narrow(1, 0, 1), b[0][0], a.flip(1)})
    EXPECT_TRUE(each(formula, a, other).allclose(formula(a, other), 0, 0, /*equal_nan=*/true));
}

/// Three chunks of 1,000 elements, with a gap before the last, of which that share is off.
struct Marked {
  explicit Marked(double share, int64_t room = 1 << 20) : marks(kElements, room, at::kCPU) {
    at::manual_seed(0);
    errors = at::randn({kElements}, at::kDouble) * at::pow(10, at::rand({kElements}) * -30) *
             at::rand({kElements}).lt(share);
    errors.narrow(0, 2000, 500).zero_();
    for (const int64_t begin : {0, 1000, 2500}) {
      const at::Tensor some = errors.narrow(0, begin, 1000);
      marks.add(begin, Marks::encode(some.abs(), some, at::zeros_like(some)));
    }
  }

  [[nodiscard]] Estimate all(double bound) const {
    Marks::Decoded none;
    const Block block({{{kElements, 0}}, {}}, {1}, 0, {0, kElements});
    return marks.true_values(block, at::zeros_like(errors), bound, none).value();
  }

  static constexpr int64_t kElements = 3500;
  Marks marks;
  at::Tensor errors;
};

TEST(Marks, KeepEachErrorToItsOwnPrecision) {
  for (const double share : {0.01, 0.2, 0.9}) {
    const Marked marked(share);
    ASSERT_TRUE(marked.marks.exact());
    EXPECT_FALSE(marked.all(10).slack.defined());
    EXPECT_TRUE(marked.all(10).values.allclose(marked.errors, 1.0 / 256, 0)) << share;

    const at::Tensor order = at::randperm(Marked::kElements, at::kLong);
    const at::Tensor values = at::zeros_like(marked.errors);
    EXPECT_TRUE(marked.marks.correct({order.const_data_ptr<int64_t>(), Marked::kElements},
                                     elements_of(values)));
    EXPECT_TRUE(values.equal(marked.all(10).values.take(order))) << share;
  }
}

TEST(Marks, GiveTheirBoundForErrorsThatDidNotFit) {
  const Marked marked(0.9, /*room=*/4500);
  EXPECT_FALSE(marked.marks.exact());
  const auto [values, slack] = marked.all(10);
  EXPECT_TRUE(
      (values - marked.errors).abs().le(slack + marked.errors.abs() / 256).all().item<bool>());
  EXPECT_TRUE(slack.gt(0).slice(0, 2500).equal(marked.errors.ne(0).slice(0, 2500)));
}

TEST(Marks, TakeNoErrorBeyondTheirRangeForKnownOrForNone) {
  const at::Tensor errors = at::tensor({1e-200, 1e20, std::nan(""), 0.0});
  Marks marks(4, 1 << 20, at::kCPU);
  marks.add(0, Marks::encode(errors.ne(0).to(at::kDouble), errors, at::zeros_like(errors)));
  Marks::Decoded none;
  const auto [values, slack] =
      marks.true_values({{{{4, 0}}, {}}, {1}, 0, {0, 4}}, at::zeros_like(errors), 1e30, none)
          .value();
  EXPECT_GT(values[0].item<double>(), 0);
  EXPECT_TRUE(slack.equal(at::tensor({0.0, 1e30, 1e30, 0.0})));
}

}  // namespace
}  // namespace halfwatch::detail
