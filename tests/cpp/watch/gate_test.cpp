#include <gtest/gtest-spi.h>

#include <sstream>

#include "support/support.h"

namespace halfwatch {
namespace {

ON_EVERY_SCANNER(Gate);

TEST_P(Gate, TooLittleHeadroomIsAFinding) {
  const at::Tensor x = full(100);
  const auto square = [&] { return x * x; };  // 2.7 bits
  EXPECT_THAT(run(square, {.min_headroom_bits = 2}).report, IsOk());
  const Report report = run(square, {.min_headroom_bits = 3}).report;
  ASSERT_THAT(report, Found(Kind::near_miss, "mul"));
  EXPECT_THAT(report.first()->consequence, HasSubstr("min_headroom_bits is 3"));
  EXPECT_THAT(run(square, {.allow = {"mul"}, .min_headroom_bits = 3}).report, IsOk());
  EXPECT_THAT(run(square, {.near_miss_bits = 0, .min_headroom_bits = 3}).report, Not(IsOk()));
  EXPECT_THAT(run(square, {.near_miss_bits = 3, .min_headroom_bits = 1}).report.notes(), SizeIs(1));
  EXPECT_THAT([] { Watch({.min_headroom_bits = -1}); }, Refused("min_headroom_bits"));
}

TEST_P(Gate, MasksAndHarmlessOverflowsNeedNoHeadroom) {
  const at::Tensor scores = full(-100, {4, 4});
  const at::Tensor padding = full(1, {4, 4}).triu(1);
  for (const double mask : {-1e4, -65504.0}) {
    EXPECT_NO_OVERFLOW_WITH({.min_headroom_bits = 4}, (scores + padding * mask).softmax(-1));
  }
  EXPECT_NO_OVERFLOW_WITH({.min_headroom_bits = 4}, ((-scores).exp() + 1).reciprocal() + 1);
}

TEST_P(Gate, AScoreBesideAnInfiniteMaskNeedsHeadroom) {
  const at::Tensor scores = values({30000, 1});
  const at::Tensor mask = values({0, -kInf});
  EXPECT_THAT(run([&] { return (scores + mask).softmax(-1); }, {.min_headroom_bits = 2}).report,
              Found(Kind::near_miss, "add"));
}

TEST_P(Gate, AnOverflowComesBeforeTheNearMissesThatLedToIt) {
  const at::Tensor x = full(200);
  const Report report = run([&] { return (x * x).pow(2); }, {.min_headroom_bits = 2}).report;
  EXPECT_THAT(report, Found(Kind::overflow, "pow"));
  EXPECT_EQ(report.findings().at(1).kind, Kind::near_miss);
}

TEST_P(Gate, AModelThatWasNotConvertedIsNotOk) {
  const Options options{.allow_unobserved = true, .require_dtype = at::kHalf};
  const at::Tensor wide = full(3, {4, 8}, at::kFloat);
  EXPECT_NO_OVERFLOW_WITH(options, rms_norm(wide.to(at::kHalf)));
  EXPECT_NO_OVERFLOW_WITH(options, wide.to(at::kHalf));
  EXPECT_NONFATAL_FAILURE(EXPECT_NO_OVERFLOW_WITH(options, rms_norm(wide)),
                          "no op computed in fp16");
  EXPECT_NONFATAL_FAILURE(EXPECT_NO_OVERFLOW_WITH(options, rms_norm(wide).to(at::kHalf)), "fp16");
  EXPECT_THAT([] { Watch({.require_dtype = at::kLong}); }, Refused("require_dtype"));
}

TEST(GateMacros, TakeOptions) {
  EXPECT_NO_OVERFLOW_WITH({.allow = {"mul"}}, filled(300) * filled(300));
  ASSERT_NO_OVERFLOW_WITH((Options{.allow = {"mul"}, .strict = true}), filled(300) * filled(300));
  EXPECT_FATAL_FAILURE(ASSERT_NO_OVERFLOW_WITH({.min_headroom_bits = 15}, filled(3) * 2),
                       "near_miss in aten::mul");
}

TEST(GateMacros, FirstOpMatchesAsARuleDoes) {
  const Report report = run([] { return filled(300).pow_(2); }).report;
  EXPECT_THAT(report,
              AllOf(FirstOp("pow"), FirstOp(std::string("aten::pow")), FirstOp("aten::pow_"),
                    FirstOp("p*"), FirstOp(::testing::EndsWith("pow_"))));
  EXPECT_THAT(report, AllOf(Not(FirstOp("mul")), Not(FirstOp("po")), Not(FirstOp("pow@norm"))));
  const at::Tensor broken = filled(kInf);
  Watch watch;
  watch.record("engine.output", broken);
  EXPECT_THAT(watch.finish(), FirstOp("engine.output"));
}

TEST(UnusedAllow, GetsAWarningUnlessAnyRunUsedIt) {
  Monitor monitor({.allow = {"mul", "pow@norm"}});
  const auto warnings = [&](double value) {
    return monitor.run("", [&] { return filled(value) * filled(value); }).report->warnings();
  };
  const std::string pow = "allow 'pow@norm' matched no finding";
  EXPECT_THAT(warnings(1), ElementsAre("allow 'mul' matched no finding", pow));
  EXPECT_THAT(warnings(300), ElementsAre(pow));
  EXPECT_THAT(warnings(1), SizeIs(2));
  EXPECT_THAT(monitor.report().warnings(), ElementsAre(pow));
}

Report scaled_by(double gain, at::IntArrayRef shape = {4, 8}, at::ScalarType dtype = at::kHalf) {
  const at::Tensor x = filled(2, shape, dtype);
  return run([&] {
           const Scope scope("head");
           return (x + 1) * gain;
         })
      .report;
}

TEST(Regressions, NameTheSitesThatLostHeadroom) {
  const Report baseline = Report::from_json(scaled_by(10).to_json());
  EXPECT_THAT(regressions(baseline, scaled_by(20, {64, 3})), IsEmpty());
  EXPECT_THAT(regressions(baseline, scaled_by(80), /*bits=*/3), IsEmpty());
  const std::vector<Regression> found = regressions(baseline, scaled_by(80, {1, 1}));
  ASSERT_THAT(found, SizeIs(1));
  EXPECT_EQ((std::ostringstream() << found[0]).str(),
            "aten::mul at head: fp16 headroom fell from 11.1 bits to 8.1 bits");
  EXPECT_THAT(regressions(scaled_by(0), baseline), IsEmpty());
  EXPECT_THAT(regressions(scaled_by(1, {1}, at::kFloat), scaled_by(8, {1}, at::kFloat)), SizeIs(1));
}

TEST(Regressions, NameANewFindingOnce) {
  const Report broken = scaled_by(60000);
  const std::vector<Regression> found = regressions(scaled_by(10), broken);
  ASSERT_THAT(found, SizeIs(1));
  EXPECT_EQ(found[0].finding.value().kind, Kind::overflow);
  EXPECT_THAT(regressions(broken, broken), IsEmpty());
}

TEST(Regressions, RefuseWhatCannotBeCompared) {
  const Report report = scaled_by(1);
  const auto against = [&](const Report& baseline) {
    return [&, baseline] { regressions(baseline, report); };
  };
  EXPECT_THAT(against(Report()), Refused("share no site"));
  EXPECT_THAT(against(scaled_by(1, {1}, at::kBFloat16)), Refused("share no site"));
  EXPECT_THAT(against(run([] { return filled(1) + 1; }, {.max_sites = 1}).report),
              Refused("max_sites"));
  EXPECT_THAT(against(forecast([] { return filled(1, {1}, at::kFloat); }, at::kHalf)),
              Refused("forecast"));
  EXPECT_THAT([&] { regressions(report, report, -1); }, Refused("at least 0"));
}

}  // namespace
}  // namespace halfwatch
