// host VALUE ENDING: squares VALUE in fp16 as a program that knows nothing of halfwatch might, and
// then ends in that way. tests/python/cli/test_exec.py runs it.

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <dlfcn.h>
#include <err.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <iostream>
#include <map>
#include <thread>

#include "pool.h"

// NOLINTBEGIN(concurrency-mt-unsafe, bugprone-signal-handler): as real programs do
namespace {

double value = 0;
std::atomic<bool> stopping{false};

void work() {
  const at::Tensor x = at::full({4, 8}, value, at::kHalf);
  const at::Tensor squares = x * x;  // the fault
  static_cast<void>(squares.sum(at::kFloat).item<float>());
}

/// A mask that overflows, and stays a suspect until its softmax.
void attend() {
  const at::Tensor mask = at::full({256, 256}, -65504, at::kHalf).triu(1);
  const at::Tensor scores = at::full({256, 256}, -100, at::kHalf) + mask;
  static_cast<void>(scores.softmax(-1));
}

/// Unbuffered, since a handler's exit() would print again a line that was just being flushed.
void ready() {
  constexpr std::string_view kLine = "ready\n";
  if (write(STDOUT_FILENO, kLine.data(), kLine.size()) < 0) std::abort();
}

/// For a handler that calls exit(), which may hang, watched or not, if it has interrupted malloc.
void scale_in_place() {
  static const at::Tensor scores = at::ones({64, 64}, at::kHalf);
  scores.mul_(scores);
}

void serve(void (*request)()) {
  attend();  // starts the workers, which a signal may go to as well
  work();
  request();
  ready();
  while (!stopping) request();
}

void serve_with(void (*handler)(int), void (*request)() = attend) {
  for (const int number : {SIGINT, SIGTERM}) {
    if (std::signal(number, handler) != SIG_DFL) std::abort();
  }
  serve(request);
}

void wait_for_a_signal() {
  sigset_t set;
  sigemptyset(&set);
  sigaddset(&set, SIGINT);
  sigaddset(&set, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &set, nullptr);
  work();
  ready();
  int number = 0;
  sigwait(&set, &number);
}

void fork_a_worker() {
  static_cast<void>(at::ones({2}) + 1);
  if (fork() == 0) work(), _exit(0);
  wait(nullptr);
}

/// This kernel calls other ops on its workers, and so does its replay.
void convolve() {
  at::set_num_threads(2);
  at::globalContext().setUserEnabledMkldnn(false);
  const at::Tensor images = at::full({8, 2, 6, 6, 6}, value, at::kHalf);
  static_cast<void>(at::conv3d(images, at::full({2, 2, 2, 2, 2}, value, at::kHalf)));
}

/// The library's constructor runs ops while another thread does.
void load_while_working() {
  std::thread other([] {
    while (!stopping) work();
  });
  const bool loaded = dlopen(HALFWATCH_PLUGIN, RTLD_NOW) != nullptr;
  stopping = true;
  other.join();
  if (!loaded) std::abort();
}

}  // namespace

int main(int /*argc*/, char** argv) {
  value = std::stod(argv[1]);
  const std::map<std::string, void (*)()> endings = {
      {"return", work},
      {"nothing", [] {}},
      {"exit", [] { work(), std::exit(0); }},
      {"_exit", [] { work(), _exit(0); }},
      {"quick_exit", [] { work(), std::quick_exit(0); }},
      {"errx", [] { work(), errx(0, "done"); }},
      {"exit on a thread", [] { std::thread([] { work(), std::exit(0); }).join(); }},
      {"pthread_exit", [] { std::thread(work).detach(), pthread_exit(nullptr); }},
      {"thread", [] { std::thread([] { std::thread(work).join(); }).join(); }},
      {"early pool", [] { run_on_pool(work); }},
      {"parallel_for",
       [] {
         at::set_num_threads(2);
         at::parallel_for(0, 2, 1, [](int64_t i, int64_t) { i == 1 ? work() : void(); });
       }},
      {"launch",
       [] {
         at::launch([] { work(), stopping = true; });
         while (!stopping) std::this_thread::yield();
       }},
      {"fork", fork_a_worker},
      {"plugin", load_while_working},
      {"convolve", convolve},
      {"fail", [] { work(), std::exit(7); }},
      {"throw", [] { work(), throw std::runtime_error("no luck"); }},
      {"kill", [] { work(), raise(SIGKILL); }},
      {"busy", [] { serve(attend); }},
      {"idle", [] { work(), ready(), pause(), std::cout << "woken"; }},
      {"worker", [] { std::thread(serve, attend).join(); }},
      {"graceful",
       [] {
         serve_with([](int) { stopping.exchange(true) ? _exit(9) : void(); });
         std::this_thread::sleep_for(std::chrono::milliseconds(100));
       }},
      {"exit in handler",
       [] { serve_with([](int) { std::exit(gettid() == getpid() ? 0 : 9); }, scale_in_place); }},
      {"raise in handler", [] { serve_with([](int n) { std::signal(n, SIG_DFL), raise(n); }); }},
      {"sigwait", wait_for_a_signal},
  };
  endings.at(argv[2])();
}
// NOLINTEND(concurrency-mt-unsafe, bugprone-signal-handler)
