#include <halfwatch/halfwatch.h>

#include <atomic>

#include "support/support.h"

namespace halfwatch {
namespace {

TEST(Monitor, GivesEachRequestItsVerdictAndAddsUpSites) {
  Monitor monitor;
  on_threads(4, [&](int thread) {
    for (int i = 0; i < 100; ++i) {
      const bool faulty = thread == 2 && i == 77;
      const at::Tensor x = filled(faulty ? 300 : 3);
      const auto served =
          monitor.run(std::to_string(thread) + "/" + std::to_string(i), [&] { return x * x; });
      EXPECT_EQ(served.report.value().ok(), !faulty);
      static_cast<void>(monitor.report());
    }
  });
  const Report report = monitor.report();
  EXPECT_THAT(report.findings(), ElementsAre(Field(&Finding::label, "2/77")));
  ASSERT_THAT(report.sites(), ElementsAre(Field(&Site::calls, 400)));
  EXPECT_EQ(report.sites()[0].stats.pos_inf, 32);
}

TEST(Monitor, SamplesAndSwitchesAtRunTime) {
  Monitor monitor({}, 10);
  const auto watched = [&](int requests) {
    int count = 0;
    for (int i = 0; i < requests; ++i) count += monitor.run("", [] { filled(1); }).report ? 1 : 0;
    return count;
  };
  EXPECT_THAT(monitor.report(), Not(IsOk()));
  EXPECT_EQ(watched(100), 10);
  monitor.set_enabled(false);
  EXPECT_EQ(watched(100), 0);
  monitor.set_enabled(true);
  monitor.set_sample_every(1);
  EXPECT_EQ(watched(5), 5);
  EXPECT_EQ(monitor.requests(), 205);
  EXPECT_EQ(monitor.watched(), 15);
  EXPECT_THAT(monitor.report(), IsOk());
  EXPECT_THAT([&] { monitor.set_sample_every(0); }, Refused("sample_every"));
}

TEST(Monitor, KeepsTheFirstFindingsAndThoseOfRequestsThatThrow) {
  Monitor monitor({.on_finding = OnFinding::raise, .max_findings = 2, .max_sites = 3});
  const at::Tensor x = filled(300);
  for (int i = 0; i < 10; ++i) {
    const auto serve = [&] {
      const Scope scope(std::to_string(i));
      return i % 2 == 0 ? rms_norm(x) : x * x;
    };
    EXPECT_THROW(monitor.run(std::to_string(i), serve), FindingError);
  }
  const Report report = monitor.report();
  EXPECT_THAT(report.findings(),
              ElementsAre(Field(&Finding::label, "0"), Field(&Finding::label, "1")));
  EXPECT_EQ(report.counts().dropped_findings, 8);
  EXPECT_THAT(report.sites(), SizeIs(3));
}

/// Has had its one sampled request.
struct Unsampled : Monitor {
  explicit Unsampled(Options options = {}, bool rerun = false)
      : Monitor(std::move(options), 1000000, rerun) {
    run("first", [] { return filled(3) * 2; });
  }
};

ON_EVERY_SCANNER(Serving);

TEST_P(Serving, ABadResultIsReportedAndTheNextHundredRequestsAreWatched) {
  for (const double value : {0.0, kInf, -kInf, std::nan("")}) {
    Unsampled monitor;
    EXPECT_FALSE(monitor.run("sound", [] { return full(1); }).report);
    EXPECT_THAT(monitor.report(), IsOk());
    EXPECT_THAT(monitor.run("bad", [&] { return full(value); }).report.value(), Not(IsOk()));
    for (int i = 0; i < 150; ++i)
      EXPECT_EQ(monitor.run("", [] { return full(1); }).report.has_value(), i < 100);
    EXPECT_EQ(monitor.counters().bad_results, 1);
    EXPECT_THAT(monitor.report().to_text(), AllOf(HasSubstr("not ok: 1 bad result is unexplained"),
                                                  HasSubstr("result of bad")));
  }
}

TEST(Monitor, NoOptionExcusesAnUnexplainedResult) {
  Unsampled monitor({.allow_unobserved = true});
  Monitor::Request request(monitor, "numbers");
  EXPECT_THAT(request.finish(std::vector<float>{1, NAN}).value(), Not(IsOk()));
  EXPECT_THAT(monitor.report(), Not(IsOk()));
  EXPECT_THAT(Report::from_json(merge({monitor.report()}).to_json()), Not(IsOk()));
}

TEST(Monitor, AResultThatAWatchHasShownToBeMeantStopsCounting) {
  const at::Tensor banned = at::arange(8).gt(5);
  const auto logits = [&] { return (filled(3) * 2).masked_fill(banned, -kInf); };
  Unsampled monitor;
  monitor.run("", logits);
  EXPECT_THAT(monitor.report(), Not(IsOk()));
  for (int i = 0; i < 300; ++i) monitor.run("", logits);
  EXPECT_THAT(monitor.report(), IsOk());
  EXPECT_EQ(monitor.counters().bad_results, 1);
  EXPECT_EQ(monitor.counters().watched, 101);
  EXPECT_FALSE(monitor.run("one for each token", [&] { return std::vector(9, logits()); }).report);
  // That vouches for no other symptom, and for no other part of a result.
  EXPECT_TRUE(monitor.run("", [&] { return logits() * 0; }).report);
  monitor.run("", [&] { return std::pair(filled(1, {2}), filled(300) * (banned * -300 + 1)); });
  EXPECT_EQ(monitor.counters().bad_results, 3);
}

TEST(Monitor, AFaultThatRepeatsGivesOneCallbackOneCaptureAndACount) {
  const Folder folder;
  std::atomic<int> calls{0};
  Monitor monitor({.callback = [&](const Finding&) { ++calls; }, .capture_dir = folder.path});
  on_threads(4, [&](int) {
    for (int i = 0; i < 25; ++i)
      monitor.run("", [x = filled(300)] { return std::pair(x * x, x.pow(2)); });
  });
  const Report report = monitor.report();
  ASSERT_THAT(report.findings(), SizeIs(2));
  for (const Finding& finding : report.findings()) {
    EXPECT_EQ(finding.count, 100);
    EXPECT_TRUE(replay(finding.capture).reproduced);
  }
  EXPECT_EQ(calls, 2);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path), {}), 2);
  EXPECT_EQ(monitor.counters().findings, 200);
}

TEST_P(Serving, ARerunNamesTheOpOrSaysThatItWasRight) {
  int calls = 0;
  const at::Tensor x = full(300);
  const auto overflows = [&] { return std::pair(x * x, ++calls); };
  Unsampled no_rerun;
  no_rerun.run("", overflows);
  EXPECT_EQ(calls, 1);

  Unsampled monitor({.on_finding = OnFinding::raise}, /*rerun=*/true);
  const auto [output, report] = monitor.run("", overflows);
  EXPECT_EQ(std::pair(output.second, calls), std::pair(2, 3));
  EXPECT_THAT(report.value(), Found(Kind::overflow, "aten::mul"));

  Unsampled flaky({}, /*rerun=*/true);
  const auto served = flaky.run("", [&] { return x * (++calls == 4 ? NAN : 1); });
  EXPECT_TRUE(served.output.isnan().all().item<bool>());
  EXPECT_THAT(served.report.value().to_text(), HasSubstr("right the second time"));
  EXPECT_THAT(flaky.report(), Not(IsOk()));
  EXPECT_EQ(flaky.counters().not_reproduced, 1);
}

TEST(Monitor, AnExceptionAboutNanIsABadResult) {
  Unsampled monitor({}, /*rerun=*/true);
  EXPECT_THROW(monitor.run("", [] { throw std::runtime_error("no info"); }), std::runtime_error);
  EXPECT_THAT(monitor.report(), IsOk());
  const auto sample = [x = filled(300)] { return (x * x).softmax(-1).multinomial(1); };
  EXPECT_THROW(monitor.run("", sample), c10::Error);
  EXPECT_THAT(monitor.report(), Found(Kind::overflow, "aten::mul"));
  EXPECT_EQ(monitor.counters().bad_results, 1);
}

TEST(Monitor, ARequestThatRunsNoOpCountsAsNotSampled) {
  Monitor monitor;
  at::Tensor cached = filled(1);
  monitor.run("", [&] { return cached; });
  EXPECT_THAT(monitor.report(), Not(IsOk()));
  monitor.run("", [&] { return cached + 1; });
  EXPECT_THAT(monitor.report(), IsOk());
  EXPECT_EQ(monitor.report().counts().unsampled, 1);
}

TEST(Monitor, RerunsAtMostOneRequestInTen) {
  Unsampled monitor({}, /*rerun=*/true);
  for (int i = 0; i < 1000; ++i) monitor.run("", [] { return filled(1); });
  const at::Tensor bad = filled(NAN);
  int calls = 0;
  for (int i = 0; i < 100; ++i) monitor.run("", [&] { return ++calls, bad * 2; });
  EXPECT_EQ(calls, 110);
}

TEST_P(Serving, AFindingHasItsStepAndTheReportItsTrend) {
  Watch watch;
  at::Tensor x = full(1);
  for (int step = 0; step < 18; ++step) {
    const Scope scope("layer");
    x = x * 2;
    watch.step();
  }
  const Report report = watch.finish();
  EXPECT_EQ(report.first().value().step, 15);
  EXPECT_THAT(report.trends(),
              ElementsAre(AllOf(Field(&Trend::scope, "layer"), Field(&Trend::overflow_step, 15))));
  EXPECT_THAT(report.history(), Contains(Field(&History::steps, SizeIs(18))));
  EXPECT_THAT([&] { watch.step(); }, Refused("has finished"));
}

}  // namespace
}  // namespace halfwatch
