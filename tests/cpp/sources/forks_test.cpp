#include <ATen/Parallel.h>
#include <sys/wait.h>

#include "support/support.h"

namespace halfwatch {
namespace {

/// Whether a forked child gets through `work` in time.
bool child_completes(const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    work();
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return status == 0;
}

// ThreadSanitizer refuses threads in the child of a process that had some.
#ifndef __SANITIZE_THREAD__

TEST(Forks, AParentIsNotOkIfItsChildRunsOps) {
  const at::Tensor x = filled(3);
  for (const bool works : {false, true}) {
    Watch watch;
    const at::Tensor y = x * x;
    ASSERT_TRUE(child_completes([&] {
      if (works) rms_norm(x);
    }));
    const Report report = watch.finish();
    EXPECT_EQ(report.ok(), !works);
    EXPECT_EQ(report.unobserved().size(), works ? 1 : 0);
  }
}

TEST(Forks, AChildCanUseThreadsAfterAScanHas) {
  const at::Tensor large = at::ones({1 << 23});
  std::thread([&] {  // which has no pool yet
    at::set_num_threads(2);
    static_cast<void>(stats(large));
    EXPECT_TRUE(child_completes([&] { static_cast<void>(large + 1); }));
  })
      .join();
}

#ifndef __SANITIZE_ADDRESS__  // whose own allocator may be locked at the fork
TEST(Forks, AChildCanWatchWhateverAnotherThreadWasDoing) {
  const at::Tensor x = filled(300);
  Monitor monitor;
  const auto serve = [&] { monitor.run("", [&] { return x * x; }); };
  serve();
  const std::jthread server([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) serve();
  });
  for (int i = 0; i < 30; ++i) ASSERT_TRUE(child_completes(serve));
}
#endif

#endif

}  // namespace
}  // namespace halfwatch
