// A result is whatever outlives the watch or is read on the host.

#include "support/support.h"

namespace halfwatch {
namespace {

ON_EVERY_SCANNER(Results);

struct Ranking {
  at::Tensor scores;
  at::Tensor best;
};

/// The overflow leaves the best of each row as it is.
Ranking rank(const at::Tensor& x) {
  at::Tensor scores = x * x;
  return {scores, scores.argmax(-1)};
}

TEST_P(Results, AStructHoldsThem) {
  const at::Tensor x = values({1, 300, 2});
  EXPECT_THAT(run([&] { return rank(x).best; }).report, IsOk());
  EXPECT_THAT(run([&] { return rank(x); }).report, Found(Kind::overflow, "mul"));
  EXPECT_THAT(run([&] { return std::make_unique<Ranking>(rank(x)); }).report,
              Found(Kind::overflow, "mul"));
}

TEST_P(Results, AGuardJudgesWhatTheProgramStillHolds) {
  const at::Tensor x = values({1, 300, 2});
  const auto report_if = [&](auto keep) {
    Watch watch;
    const at::Tensor kept = keep(rank(x));
    return watch.finish();
  };
  EXPECT_THAT(report_if([](const Ranking& all) { return all.best; }), IsOk());
  EXPECT_THAT(report_if([](const Ranking& all) { return all.scores[2]; }), IsOk());
  EXPECT_THAT(report_if([](const Ranking& all) { return all.scores; }),
              Found(Kind::overflow, "mul"));
  EXPECT_THAT(report_if([](const Ranking& all) { return all.scores.view({3, 1}).t(); }),
              Found(Kind::overflow, "mul"));
}

TEST_P(Results, AGuardThatKeepsOnlyACleanSliceIsOk) {
  const at::Tensor x = values({1, 2, 3});
  const at::Tensor steps = values({0, 1, 2});
  for (const bool inference : {false, true}) {
    const c10::InferenceMode mode(inference);
    for (const int64_t from : {0, 1}) {
      Watch watch;
      const at::Tensor kept = (x / steps).slice(0, from);
      EXPECT_EQ(watch.finish().ok(), from == 1) << inference;
    }
  }
}

TEST_P(Results, ASliceThatIsAllFlushedIsWrong) {
  const at::Tensor x = values({1e-4, 1e-4, 1, 2});
  for (const int64_t from : {0, 2}) {
    Watch watch;
    const at::Tensor kept = (x * x).narrow(0, from, 2);
    EXPECT_EQ(watch.finish().ok(), from == 2);
  }
}

TEST_P(Results, WhatOnlyAutogradHoldsIsNone) {
  const at::Tensor x = values({1, 300, 2}).requires_grad_();
  Watch watch;
  const at::Tensor capped = (x * x).clamp_max(6);
  EXPECT_THAT(watch.finish(), IsOk());
  const auto in_a_struct = [&] {
    const at::Tensor scores = x * x;
    return Ranking{scores, scores.sigmoid()};
  };
  EXPECT_THAT(run(in_a_struct).report, Found(Kind::overflow, "mul"));
}

TEST_P(Results, SoAreNumbersThatAreReadOnTheHost) {
  const at::Tensor x = values({1, 300, 2});
  const auto reading = [&](int64_t place) {
    return run([&] { static_cast<void>(rank(x).scores[place].item()); }).report;
  };
  EXPECT_THAT(reading(0), IsOk());
  EXPECT_THAT(reading(1), Found(Kind::overflow, "mul"));
}

TEST(Pointer, NumbersThatAreReturnedFromOneAreResults) {
  const at::Tensor x = at::tensor({1.0, 300.0, 2.0}).to(at::kHalf);
  const auto copying = [&](int count) {
    return run([&] {
             const Ranking ranking = rank(x);
             const at::Half* first = ranking.scores.const_data_ptr<at::Half>();
             return std::vector<float>(first, first + count);
           })
        .report;
  };
  EXPECT_THAT(copying(1), IsOk());
  EXPECT_THAT(copying(3), Found(Kind::overflow, "mul"));
}

TEST(MetaTensors, AreNoWork) {
  const at::Tensor x = filled(3);
  const auto [output, report] =
      run([&] { return std::pair(x * x, at::arange(4.0, at::kMeta).reciprocal()); });
  EXPECT_THAT(report, IsOk());
  EXPECT_EQ(report.counts().ops, 1);
}

}  // namespace
}  // namespace halfwatch
