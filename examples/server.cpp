// A server on four threads that watches one request in 100. Two of the others go wrong: one has
// input so loud that its scores overflow, and one is hit by a stray write. The monitor explains
// both.
//
// Usage: server [requests [file for its metrics]]

#include <ATen/Parallel.h>
#include <ATen/ops/randn.h>
#include <halfwatch/halfwatch.h>
#include <prometheus/text_serializer.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <iostream>
#include <thread>

#include "metrics.h"

namespace {

constexpr int64_t kWidth = 16;
constexpr int64_t kSampleEvery = 100;

struct Model {
  at::Tensor keys = at::randn({kWidth, kWidth}).div(4).to(at::kHalf);
  at::Tensor tokens = at::randn({kWidth, kWidth}).to(at::kHalf);

  [[nodiscard]] at::Tensor serve(int64_t length, double loudness) const {
    const c10::InferenceMode inference;
    const halfwatch::Scope scope("attention");
    const at::Tensor x = tokens.narrow(0, 0, length).mul(loudness);
    return x.matmul(x.matmul(keys).t()).softmax(-1).matmul(x);
  }
};

double resident_mib() {
  std::ifstream memory("/proc/self/statm");
  double pages = 0;
  memory >> pages >> pages;
  return pages * getpagesize() / (1 << 20);
}

std::string name_of(int64_t request) { return "request " + std::to_string(request); }

}  // namespace

int main(int argc, char** argv) {
  const int64_t requests = argc > 1 ? std::strtoll(argv[1], nullptr, 10) : 200000;
  if (requests < 2000) {
    std::cerr << "usage: server [requests, at least 2000 [file for its metrics]]\n";
    return 2;
  }
  const int64_t loud = requests * 4 / 10 + kSampleEvery / 2;
  const int64_t unlucky = requests * 7 / 10 + kSampleEvery / 2;
  at::set_num_threads(1);
  const Model model;
  const auto folder =
      std::filesystem::temp_directory_path() / ("halfwatch-server-" + std::to_string(getpid()));
  halfwatch::Monitor monitor({.capture_dir = folder}, kSampleEvery, /*rerun=*/true);

  std::atomic<int64_t> next{0};
  std::atomic<bool> struck{false};
  double early_mib = 0;
  const auto work = [&] {
    for (int64_t id = next++; id < requests; id = next++) {
      monitor.run(name_of(id), [&] {
        at::Tensor answer = model.serve(4 + id % 8, id == loud ? 500 : 1);
        if (id == unlucky && !struck.exchange(true)) *answer.data_ptr<at::Half>() = NAN;
        return answer;
      });
      if (id == requests / 2) early_mib = resident_mib();
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) threads.emplace_back(work);
  for (std::thread& thread : threads) thread.join();

  const halfwatch::Report report = monitor.report();
  const halfwatch::Counters counters = monitor.counters();
  std::cout << counters.watched << " of " << counters.requests << " requests watched; " << early_mib
            << " MiB resident after half of them, " << resident_mib() << " MiB after all\n\n"
            << report;
  if (argc > 2)
    std::ofstream(argv[2]) << prometheus::TextSerializer().Serialize(
        example::Metrics(monitor).Collect());

  const auto& overflow = report.first();
  const bool explained = overflow && overflow->label == name_of(loud) &&
                         overflow->kind == halfwatch::Kind::overflow &&
                         halfwatch::replay(overflow->capture).reproduced &&
                         counters.bad_results == 2 && counters.not_reproduced == 1;
  return explained ? 0 : 1;
}
