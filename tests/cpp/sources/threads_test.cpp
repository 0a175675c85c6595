#include <ATen/Parallel.h>

#include <future>

#include "sources/hook.h"
#include "support/support.h"

namespace halfwatch {
namespace {

// ThreadSanitizer cannot see LibTorch's own atomics. So its pool is started first, and a worker
// keeps its references until the watch is gone.
TEST(Threads, LaunchedWorkBelongsToTheWatchAndScopeThatLaunchedIt) {
  at::launch([] {});
  on_threads(3, [](int i) {
    const at::Tensor x = filled(i == 1 ? 300 : 3);
    std::promise<void> done;
    std::promise<void> over;
    const auto launch = [&] {
      const Scope scope("worker" + std::to_string(i));
      at::launch([&, over = over.get_future().share()] {
        rms_norm(x);
        done.set_value();
        over.wait();
      });
    };
    const Report report = run([&] { launch(), done.get_future().wait(); }).report;
    over.set_value();
    EXPECT_EQ(report.counts().ops, 5);
    EXPECT_EQ(report.ok(), i != 1);
    EXPECT_EQ(report.ops().at(0).scope, "worker" + std::to_string(i));
  });
}

TEST(Threads, AWatchFollowsTheThreadsThatItStarts) {
  const at::Tensor x = filled(300);
  const std::function<void()> collapse = [&] { rms_norm(x); };
  const std::array<std::function<void()>, 3> ways{
      [&] { std::thread(collapse).join(); },
      [&] { std::async(std::launch::async, collapse).get(); },
      [&] { const std::jthread outer([&] { const std::jthread inner(collapse); }); }};
  for (const auto& way : ways) {
    const Report report = run([&] {
                            const Scope scope("worker");
                            static_cast<void>(x + 1), way();
                          }).report;
    EXPECT_THAT(report, AllOf(Found(Kind::overflow, "pow"), FirstScope("worker")));
  }
}

TEST(Threads, OfThoseThatWereThereBeforeOnlyAttachedOnesAreWatched) {
  const at::Tensor x = filled(3);
  std::promise<const Watch*> opened;
  std::jthread pool([&, watch = opened.get_future().share()] {
    on_threads(4, [&, watch](int i) {
      {
        std::optional<Attach> attach;
        if (const Watch* open = watch.get(); i > 0) attach.emplace(*open);
        for (int round = 0; round < 200; ++round) rms_norm(x);
      }
      EXPECT_FALSE(detail::hook_enabled());
      rms_norm(filled(300));
    });
  });
  Watch watch;
  opened.set_value(&watch);
  pool.join();
  const Report report = watch.finish();
  EXPECT_THAT(report, IsOk());
  EXPECT_EQ(report.counts().observed, 3 * 200 * 5);
}

TEST(Threads, AResultFromOneThatWasThereBeforeIsNotOk) {
  const at::Tensor x = filled(300);
  const auto elsewhere = [&] { return std::async(std::launch::async, rms_norm, x); };
  auto first = elsewhere();
  auto second = elsewhere();
  EXPECT_THAT(run([&] { return static_cast<void>(x + 1), first.get(); }).report.unobserved(),
              SizeIs(1));
  EXPECT_THAT(run([&] { return std::pair(x + 1, second.get()); }).report.unobserved(), SizeIs(1));
  EXPECT_THAT(run([&] { return std::pair(x + 1, x); }).report, IsOk());
}

TEST(Threads, AWatchMayFinishWhileAttachedThreadsRun) {
  const at::Tensor x = filled(300);
  Watch watch;
  std::promise<void> started;
  std::atomic<bool> stop = false;
  const std::jthread worker([&] {
    const Attach attach(watch);
    rms_norm(x);
    started.set_value();
    while (!stop) rms_norm(x);
  });
  started.get_future().wait();
  const Report report = watch.finish();
  stop = true;
  EXPECT_THAT(report, Found(Kind::overflow, "aten::pow"));
}

TEST(Threads, AWatchEndedElsewhereLetsGoOfItsThread) {
  auto watch = std::make_unique<Watch>();
  const at::Tensor x = filled(3);
  Report report;
  std::thread([&] { report = watch->finish(), watch.reset(); }).join();
  static_cast<void>(x * x);
  EXPECT_EQ(report.counts().ops, 1);
  EXPECT_FALSE(detail::hook_enabled());
  EXPECT_EQ(c10::ThreadLocalDebugInfo::current(), nullptr);
}

TEST(Threads, NestedWatchesEachSeeTheirOwnLifetimeInAnyOrderOfEnding) {
  const at::Tensor x = filled(300);
  Watch outer;
  static_cast<void>(x + x);
  Watch inner;
  rms_norm(x);
  const Report first = outer.finish();
  static_cast<void>(x - 1), static_cast<void>(x - 2);
  const Report second = inner.finish();
  EXPECT_THAT(first, Found(Kind::overflow, "aten::pow"));
  EXPECT_THAT(second, Found(Kind::overflow, "aten::pow"));
  EXPECT_EQ(first.counts().ops, 6);
  EXPECT_EQ(second.counts().ops, 7);
  EXPECT_EQ(c10::ThreadLocalDebugInfo::current(), nullptr);
}

}  // namespace
}  // namespace halfwatch
