// The probes' C interface, called as a package of version 1 calls it.

#include <halfwatch/detail/probe.h>
#include <halfwatch/monitor.h>

#include <fstream>
#include <thread>

#include "support/support.h"
#include "torch_private/no_hook.h"

namespace halfwatch {
namespace {

/// One kernel: `x * weight + 1`, in fp32 and stored narrow.
class FakePackage {
 public:
  explicit FakePackage(at::Tensor weight) : weight_(std::move(weight)) {}

  at::Tensor run(at::Tensor x, halfwatch_probe_event ending = HALFWATCH_AFTER) {
    at::Tensor y;
    detail::unwatched([&] { y = at::empty_like(x); });
    void* state = nullptr;
    const std::array<void*, 3> tensors{&x, &weight_, &y};
    const auto row = static_cast<double>(x.size(-1));
    halfwatch_probe_v1 probe{
        HALFWATCH_BEFORE, description.c_str(), &cache_, &state, tensors.data(), 3, &row, 1,
        nullptr};
    halfwatch_probe(version, &probe);
    detail::unwatched([&] { y.copy_(x.to(at::kFloat) * weight_ + 1); });
    probe.event = ending;
    probe.tensor_count = probe.size_count = 0;
    if (state != nullptr) halfwatch_probe(version, &probe);
    EXPECT_EQ(state, nullptr);
    return y;
  }

  uint32_t version = 1;
  std::string description = [] {
    std::ifstream file(HALFWATCH_FIXTURES "/v1.probe.json");
    return std::string(std::istreambuf_iterator<char>(file), {});
  }();

 private:
  at::Tensor weight_;
  void* cache_ = nullptr;
};

ON_EVERY_SCANNER(Probes);

TEST_P(Probes, AKernelIsOneOp) {
  FakePackage package(full(2, {8}));
  const at::Tensor x = full(300);
  const Report report = run([&] { return package.run(x); }).report;
  EXPECT_THAT(report, IsOk());
  ASSERT_THAT(report.ops(), SizeIs(1));
  EXPECT_EQ(report.ops()[0].op, "fused::mul+add");
  EXPECT_EQ(report.ops()[0].scope, "block");
  EXPECT_EQ(report.ops()[0].outputs[0].stats->max, 601);
}

TEST_P(Probes, AnOverflowIsPlacedAtItsOpInsideTheKernel) {
  FakePackage package(values({1, 1, 1, 1, 1, 400, 1, 1}));
  const at::Tensor x = full(300);
  const Report report = run([&] {
                          const Scope scope("encoder");
                          return package.run(x);
                        }).report;
  ASSERT_THAT(report, AllOf(Found(Kind::overflow, "aten::mul"), FirstScope("encoder.norm")));
  const Finding& first = *report.first();
  EXPECT_EQ(first.module, "norm");
  EXPECT_EQ(first.source, "model.py:10");
  EXPECT_EQ(first.true_max, 120001);
  EXPECT_EQ(first.evidence, "replay");
  EXPECT_EQ(first.operands.at(1).from, "norm.weight");
  EXPECT_THAT(first.reason, HasSubstr("fuses mul+add"));
}

TEST_P(Probes, AnOverflowThatALaterOpAbsorbsIsANote) {
  FakePackage package(full(400, {8}));
  const at::Tensor x = full(300);
  const Report report = run([&] { return package.run(x).tanh(); }).report;
  EXPECT_THAT(report, IsOk());
  EXPECT_THAT(report.notes(), SizeIs(1));
}

TEST(Probe, AnUnknownVersionIsUnobserved) {
  FakePackage package(filled(2, {8}));
  package.version = 2;
  const Report report = run([&] { return package.run(filled(1)); }).report;
  EXPECT_FALSE(report.ok());
  EXPECT_THAT(report.unobserved(),
              ElementsAre(Field(&Unobserved::reason, HasSubstr("probes are of version 2"))));
}

TEST(Probe, ADamagedDescriptionIsUnobserved) {
  for (const auto& [good, bad] : {std::pair{"\"result\": 7", "\"result\": 70"},
                                  {"\"before\": 3", "\"before\": 4"},
                                  {"null, 5, 6]", "null, 5]"},
                                  {"null, 1, 3]", "null, 9, 3]"},
                                  {"\"ops\"", "ops"}}) {
    FakePackage package(filled(2, {8}));
    package.description.replace(package.description.find(good), strlen(good), bad);
    const Report report = run([&] { return package.run(filled(1)) + 1; }).report;
    EXPECT_THAT(report.unobserved(),
                ElementsAre(Field(&Unobserved::reason, HasSubstr("a probe cannot be read"))))
        << bad;
    EXPECT_EQ(report.ops().back().op, "aten::add");
  }
}

TEST(Probe, AFunctionThatIsNotKnownLeavesOnlyStatistics) {
  FakePackage package(filled(400, {8}));
  package.description.replace(package.description.find("[\"mul\""), 6, "[\"new\"");
  const at::Tensor x = filled(300);
  const Report report = run([&] { return package.run(x); }).report;
  ASSERT_THAT(report, Found(Kind::overflow, "fused::mul+add"));
  EXPECT_EQ(report.first()->evidence, "statistics");
  EXPECT_FALSE(run([&] { return package.run(x).tanh(); }).report.ok());
}

TEST(Probe, TheWatchGoesOnAfterAKernelThrew) {
  FakePackage package(filled(2, {8}));
  const at::Tensor x = filled(300);
  const Report report = run([&] {
                          package.run(x, HALFWATCH_THREW);
                          return x.pow(2);
                        }).report;
  EXPECT_THAT(report, Found(Kind::overflow, "aten::pow"));
}

TEST(Probe, AReactionIsThrownOnlyOnceThePackageHasReturned) {
  FakePackage package(filled(400, {8}));
  const at::Tensor x = filled(300);
  int calls = 0;
  Watch watch({.on_finding = OnFinding::raise,
               .callback = [&](const Finding&) { ++calls; },
               .strict = true,
               .synchronous = true});
  const at::Tensor y = package.run(x);
  EXPECT_EQ(calls, 1);
  EXPECT_THROW(watch.finish(), FindingError);
}

TEST(Probe, RulesMatchAnyOpOfAKernel) {
  FakePackage package(filled(400, {8}));
  const at::Tensor x = filled(300);
  EXPECT_THAT(run([&] { return package.run(x); }, {.allow = {"mul@norm"}}).report, IsOk());
  EXPECT_EQ(run([&] { return package.run(x); }, {.exclude = {"add"}}).report.counts().excluded, 1);
}

TEST(Probe, EachThreadOfAMonitorHasItsOwnVerdict) {
  FakePackage package(filled(400, {8}));
  Monitor monitor;
  std::vector<std::jthread> threads;
  for (const double value : {1, 300, 2, 3}) {
    threads.emplace_back([&, x = filled(value), sound = value < 100] {
      for (int i = 0; i < 20; ++i)
        EXPECT_EQ(monitor.run("request", [&] { return package.run(x); }).report->ok(), sound);
    });
  }
  threads.clear();
  EXPECT_EQ(monitor.report().first()->count, 20);
}

TEST(Probe, AnAnalysisDoesNotPassOverAKernel) {
  FakePackage package(filled(400, {8}, at::kFloat));
  const at::Tensor x = filled(300, {4, 8}, at::kFloat);
  const Report report = forecast([&] { return package.run(x + 0); }, at::kHalf);
  EXPECT_THAT(report.unobserved(), Not(IsEmpty()));
}

}  // namespace
}  // namespace halfwatch
