// The rules, one each. tests/python has the larger set of labelled cases.

#include "support/support.h"

namespace halfwatch {
namespace {

ON_EVERY_SCANNER(Verdict);

TEST_P(Verdict, NamesTheSquareThatZeroesANorm) {
  const at::Tensor x = full(5416);
  const Report report = run([&] { return rms_norm(x); }).report;
  ASSERT_THAT(report, Found(Kind::overflow, "aten::pow"));
  EXPECT_THAT(report.findings(), SizeIs(1));
  const Finding& finding = report.findings()[0];
  EXPECT_EQ(finding.index, 1);
  EXPECT_EQ(finding.reason, "true maximum 2.93e7 is 448x the fp16 limit of 65504");
  EXPECT_EQ(finding.consequence,
            "mean -> add -> rsqrt -> mul (op 5): output collapsed to zero, 32 of 32");
  EXPECT_EQ(finding.evidence, "replay");
  EXPECT_EQ(
      finding.remedy,
      "compute pow .. rsqrt in fp32, or use bf16; or keep fp16 with halfwatch repair --rescale");
  EXPECT_THAT(finding.source, HasSubstr("verdict_test.cpp:"));
  EXPECT_EQ(finding.operands.at(0).stats, reference_stats(x));
}

TEST_P(Verdict, AnOverflowThatNothingConsumesCounts) {
  const at::Tensor big = full(300);
  EXPECT_THAT(run([&] { static_cast<void>(big * big); }).report,
              Found(Kind::overflow, "aten::mul"));
  EXPECT_THAT(run([&] { return (big * big).isinf(); }).report, Found(Kind::overflow, "aten::mul"));
  const at::Tensor rising = values({300, 310});
  EXPECT_THAT(run([&] { return (rising * rising).argmax(); }).report,
              Found(Kind::overflow, "aten::mul"));
}

TEST_P(Verdict, AFaultInTheResultCountsThoughAnotherReaderWasHarmless) {
  const at::Tensor big = full(300);
  const auto both = [&] {
    const at::Tensor square = big * big;
    return std::pair(square.tanh(), square);
  };
  EXPECT_THAT(run(both).report, Found(Kind::overflow, "aten::mul"));
  EXPECT_THAT(run([&] { return both().first; }).report, IsOk());
}

TEST_P(Verdict, ReadingOnlyTheCleanPartExcusesOnlyATensorThatIsGone) {
  const at::Tensor x = values({1, 2, 300});
  EXPECT_THAT(run([&] { return (x * x).slice(0, 0, 2).sum(); }).report, IsOk());
  Watch watch;
  const at::Tensor kept = x * x;
  static_cast<void>(kept.slice(0, 0, 2).sum());
  EXPECT_THAT(watch.finish(), Found(Kind::overflow, "aten::mul"));
}

TEST_P(Verdict, ABufferOverwrittenUnreadStillCounts) {
  const at::Tensor big = full(300);
  at::Tensor out = full(0);
  const Report report = run([&] {
                          at::mul_out(out, big, big);
                          at::add_out(out, big, big);
                        }).report;
  EXPECT_THAT(report, Found(Kind::overflow, "aten::mul"));
}

TEST_P(Verdict, MasksThatOverflowLeaveANote) {
  const at::Tensor mask = values({0, -65504});
  const at::Tensor scores = values({-30, -30});
  const Report report = run([&] { return (scores + mask).softmax(-1); }).report;
  EXPECT_THAT(report, IsOk());
  EXPECT_THAT(report.notes(), ElementsAre(Field(&Finding::consequence, HasSubstr("softmax"))));
  EXPECT_THAT(run([&] { return (scores + mask).softmax(-1); }, {.strict = true}).report,
              Found(Kind::overflow, "aten::add"));
}

TEST_P(Verdict, LiteralMasksAndHonestZerosAreSilent) {
  const at::Tensor x = full(-1);
  const Report report =
      run([&] { return std::pair(x.masked_fill(x < 0, -kInf), x.relu() * x); }).report;
  EXPECT_THAT(report, IsOk());
  EXPECT_THAT(report.notes(), IsEmpty());
}

TEST_P(Verdict, AClampToTheLimitHidesNothing) {
  const at::Tensor big = full(300);
  EXPECT_THAT(run([&] { return (big * big).clamp(-65000, 65000); }).report,
              Found(Kind::overflow, "aten::mul"));
}

TEST_P(Verdict, ADivisionByAFlushedZeroIsTheUnderflowsFault) {
  const at::Tensor x = values({0, 2});
  EXPECT_THAT(run([&] { return x / (x + 1e-12); }).report, Found(Kind::underflow, "aten::add"));
  const at::Tensor epsilon = at::scalar_tensor(1e-12, at::kFloat);
  EXPECT_THAT(run([&] { return x / (x + epsilon); }).report, Found(Kind::underflow, "aten::add"));
  EXPECT_THAT(run([&] { return x / x; }).report, Found(Kind::nan, "aten::div"));
  const at::Tensor tiny = full(1e-4);
  EXPECT_THAT(run([&] { return tiny * tiny; }).report, Found(Kind::underflow, "aten::mul"));
}

TEST_P(Verdict, AnAverageNeedsNoReplayOfWhatWasFlushed) {
  const at::Tensor x = at::cat({full(1e-4, {1, 4, 4, 4}), full(1, {3, 4, 4, 4})});
  const auto pool = [&] { return at::adaptive_avg_pool3d(x * x, {2, 2, 2}); };
  EXPECT_THAT(run(pool, {.replay_bytes = 1}).report, IsOk());
}

TEST_P(Verdict, ALerpCarriesABoundByItsWeight) {
  const at::Tensor x = at::cat({full(1e-4), full(1)});
  const at::Tensor zeros = at::zeros_like(x);
  const auto with = [&](const auto& weight) {
    return run([&] { return at::lerp(zeros, x * x, weight); }, {.replay_bytes = 1}).report;
  };
  EXPECT_THAT(with(0.5), IsOk());
  EXPECT_THAT(with(60000).unobserved(), SizeIs(1));
  EXPECT_THAT(with(at::full_like(x, 60000)).unobserved(), SizeIs(1));
}

TEST_P(Verdict, AKernelThatOverflowsInsideCollapses) {
  const at::Tensor x = full(1e25, {2, 16}, at::kBFloat16);
  EXPECT_THAT(run([&] { return at::rms_norm(x, {16}); }).report,
              Found(Kind::collapse, "aten::rms_norm"));
}

TEST_P(Verdict, ABadWeightIsNotTheOpsFault) {
  const at::Tensor weight = full(1, {128, 128});
  weight[5][7] = std::nan("");
  const at::Tensor x = full(1, {2, 128});
  const Report report = run([&] { return at::linear(x, weight).relu().sum(); }).report;
  ASSERT_THAT(report, Found(Kind::bad_input, "aten::linear"));
  EXPECT_THAT(report.findings(),
              ElementsAre(Field(&Finding::reason, HasSubstr("'weight' already held 1 NaN"))));
}

TEST_P(Verdict, ABadInputCountsThoughOnlyAnIndexComesOfIt) {
  const at::Tensor logits = values({1, std::nan("")});
  EXPECT_THAT(run([&] { return logits.argmax(); }).report, Found(Kind::bad_input, "aten::argmax"));
}

TEST_P(Verdict, PoisonMakesUnwrittenMemoryFailEveryTime) {
  const at::Tensor row = full(1, {1, 8});
  const auto read = [&](int64_t rows) {
    return run(
               [&] {
                 const at::Tensor cache = row.new_empty({4, 8});
                 cache.slice(0, 0, 1).copy_(row);
                 return cache.slice(0, 0, rows).sum();
               },
               {.poison_empty = true})
        .report;
  };
  EXPECT_THAT(read(1), IsOk());
  EXPECT_THAT(read(2), Found(Kind::uninitialized, "aten::sum"));
}

TEST_P(Verdict, ANearMissIsANote) {
  const at::Tensor x = full(200);
  const Report report = run([&] { return x * x; }).report;
  EXPECT_THAT(report, IsOk());
  EXPECT_THAT(report.notes(), ElementsAre(Field(&Finding::kind, Kind::near_miss)));
  EXPECT_THAT(run([&] { return x * x; }, {.near_miss_bits = 0}).report.notes(), IsEmpty());
}

TEST_P(Verdict, BackwardOpsAreWatched) {
  const at::Tensor x = full(1e-3).requires_grad_();
  const Report report =
      run([&] { (x * 300 * 300).mean(-1).sum(at::kFloat).mul(100).backward(); }).report;
  EXPECT_THAT(report, Found(Kind::overflow, "aten::mul"));
  EXPECT_GT(report.findings().at(0).index, 5);
}

}  // namespace
}  // namespace halfwatch
