#include "support/support.h"

namespace halfwatch {
namespace {

Report two_norms(Options options) {
  const at::Tensor x = filled(300);
  return run(
             [&] {
               for (const char* layer : {"0", "1"}) {
                 const Scope block("block");
                 const Scope index(layer);
                 rms_norm(x);
               }
             },
             std::move(options))
      .report;
}

TEST(Options, RaiseStopsAtTheOpThatShowsTheFault) {
  const at::Tensor x = filled(300);
  Watch watch({.on_finding = OnFinding::raise});
  const at::Tensor weights = x.pow(2).softmax(-1);
  EXPECT_THAT([&] { static_cast<void>(weights.matmul(x.t())); },
              ::testing::Throws<FindingError>(
                  ::testing::Property(&FindingError::finding, Field(&Finding::op, "aten::pow"))));
  EXPECT_THAT(watch.finish(), Found(Kind::overflow, "aten::pow"));
  EXPECT_THROW(run([&] { return x * x; }, {.on_finding = OnFinding::raise}), FindingError);
}

TEST(Options, RaiseStopsSoonAfterAWrongOutputThatNothingMends) {
  at::Tensor x = filled(300);
  Watch watch({.on_finding = OnFinding::raise});
  x = rms_norm(x);
  const auto go_on = [&] {
    for (int i = 0; i < 100; ++i) x = x.neg();
  };
  EXPECT_THROW(go_on(), FindingError);
  EXPECT_LT(watch.finish().counts().ops, 80);
}

TEST(Options, RaiseNeverThrowsFromADestructorOrOverAnOpsException) {
  const at::Tensor x = filled(300);
  EXPECT_NO_THROW({
    const Watch watch({.on_finding = OnFinding::raise});
    static_cast<void>(x * x);
  });
  EXPECT_THAT(
      [&] { run([&] { return x.masked_fill(x > 0, -1e9); }, {.on_finding = OnFinding::raise}); },
      ::testing::ThrowsMessage<std::exception>(
          AllOf(HasSubstr("without overflow"), Not(HasSubstr("halfwatch: ")))));
}

TEST(Options, ACallbackHearsOfEachFindingAndItsOpsAreNotWatched) {
  std::vector<std::string> scopes;
  const Report report = two_norms({.callback = [&](const Finding& finding) {
    scopes.push_back(finding.scope);
    filled(300).pow(2);
  }});
  EXPECT_THAT(scopes, ElementsAre("block.0", "block.1"));
  EXPECT_EQ(report.counts().ops, 10);
}

TEST(Options, ACallbacksExceptionLeavesFromTheOpAndTheWatchGoesOn) {
  const at::Tensor x = filled(300);
  Watch watch({.callback = [](const Finding&) { throw std::domain_error("stop"); }});
  EXPECT_THROW(x.pow(2).softmax(-1).matmul(x.t()), std::domain_error);
  static_cast<void>(x + x);
  EXPECT_EQ(watch.finish().ops().back().op, "aten::add");
}

TEST(Options, ACallbackMayEndItsOwnWatch) {
  std::optional<Watch> watch;
  watch.emplace(Options{.callback = [&](const Finding&) { watch.reset(); }});
  const at::Tensor x = filled(300);
  EXPECT_EQ(stats(x.pow(2).softmax(-1).matmul(x.t())).nan, 16);
  EXPECT_FALSE(watch);
}

TEST(Options, AllowedFindingsStayAsNotes) {
  const Report one = two_norms({.allow = {"pow@block.0"}});
  EXPECT_THAT(one.findings(), ElementsAre(Field(&Finding::scope, "block.1")));
  EXPECT_THAT(one.notes(), ElementsAre(Field(&Finding::consequence, HasSubstr("allowed"))));
  for (const char* rule : {"aten::pow", "@block", "p*@*.*"})
    EXPECT_THAT(two_norms({.allow = {rule}, .strict = true}), IsOk()) << rule;
  EXPECT_THAT(two_norms({.allow = {"@bl"}}).findings(), SizeIs(2));
}

TEST(Options, ExcludedOpsAreCountedAndRaiseNoAlarmDownstream) {
  const Report report = two_norms({.exclude = {"pow"}});
  EXPECT_THAT(report, IsOk());
  EXPECT_EQ(report.counts().excluded, 2);
  EXPECT_THAT(two_norms({.include = {"@block.1"}}).findings(),
              ElementsAre(Field(&Finding::scope, "block.1")));
  EXPECT_THAT(two_norms({.exclude = {"rsqrt"}}), Found(Kind::overflow, "aten::pow"));
  const Report nothing = two_norms({.include = {"@decoder"}});
  EXPECT_THAT(nothing, Not(IsOk()));
  EXPECT_THAT(nothing.warnings(), ElementsAre(HasSubstr("'@decoder' matched no op")));
}

TEST(Options, BadOnesAreRefusedByName) {
  const std::vector<std::pair<Options, const char*>> bad = {
      {{.include = {"powe"}}, "option include: there is no op aten::powe"},
      {{.exclude = {"encoder.block"}}, "option exclude"},
      {{.allow = {"pow@"}}, "option allow"},
      {{.allow = {""}}, "option allow"},
      {{.near_miss_bits = std::nan("")}, "near_miss_bits"},
      {{.replay_bytes = -1}, "replay_bytes"},
      {{.max_ops = 0}, "max_ops"},
      {{.max_findings = 0}, "max_findings"},
      {{.max_sites = -3}, "max_sites"},
      {{.capture_bytes = 0}, "capture_bytes"},
      {{.rank = -1}, "rank"},
  };
  for (const auto& pair : bad) {
    EXPECT_THAT([&] { const Watch watch(pair.first); }, Refused(pair.second));
    EXPECT_THAT([&] { const Monitor monitor(pair.first); }, Refused(pair.second));
  }
}

TEST(Options, CapsDropTheLatestAndCountThem) {
  const at::Tensor x = filled(300);
  const Report report = run(
                            [&] {
                              at::Tensor earliest = x * x;  // judged last of all
                              for (int i = 0; i < 50; ++i) {
                                const Scope scope(std::to_string(i));
                                rms_norm(x);
                              }
                              return earliest;
                            },
                            {.max_ops = 7, .max_findings = 3, .max_sites = 11})
                            .report;
  EXPECT_THAT(report, Found(Kind::overflow, "aten::mul"));
  EXPECT_THAT(report.findings(), SizeIs(3));
  EXPECT_EQ(report.counts().dropped_findings, 48);
  EXPECT_THAT(report.ops(), SizeIs(7));
  EXPECT_EQ(report.ops().back().index, 251);
  EXPECT_EQ(report.counts().dropped_ops, 244);
  EXPECT_THAT(report.sites(), SizeIs(11));
  EXPECT_EQ(report.counts().dropped_sites, 240);
}

}  // namespace
}  // namespace halfwatch
