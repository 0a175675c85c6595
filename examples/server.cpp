// A server on four threads, in which one request claims more tokens than it sent, and so reads the
// part of a cache that nobody wrote. The first occurrence is enough to name it and to replay it.
//
// Usage: server [requests]

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <halfwatch/halfwatch.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <iostream>
#include <thread>

namespace {

constexpr int64_t kWidth = 16;
constexpr int64_t kCapacity = 16;

struct Model {
  at::Tensor keys = at::randn({kWidth, kWidth}).div(4).to(at::kHalf);
  at::Tensor tokens = at::randn({kCapacity, kWidth}).to(at::kHalf);

  [[nodiscard]] at::Tensor serve(int64_t sent, int64_t claimed) const {
    const c10::InferenceMode inference;
    const halfwatch::Scope scope("attention");
    const at::Tensor cache = at::empty({kCapacity, kWidth}, at::kHalf);
    cache.narrow(0, 0, sent).copy_(tokens.narrow(0, 0, sent).matmul(keys));
    const at::Tensor scores = tokens[sent - 1].matmul(cache.narrow(0, 0, claimed).t());
    return scores.softmax(-1).matmul(tokens.narrow(0, 0, claimed));
  }
};

double resident_mib() {
  std::ifstream memory("/proc/self/statm");
  double pages = 0;
  memory >> pages >> pages;
  return pages * getpagesize() / (1 << 20);
}

}  // namespace

int main(int argc, char** argv) {
  const int64_t requests = argc > 1 ? std::strtoll(argv[1], nullptr, 10) : 200000;
  if (requests < 10) {
    std::cerr << "usage: server [requests, at least 10]\n";
    return 2;
  }
  const int64_t faulty = requests * 7 / 10 + 1;
  at::set_num_threads(1);
  const Model model;
  const auto folder =
      std::filesystem::temp_directory_path() / ("halfwatch-server-" + std::to_string(getpid()));
  halfwatch::Monitor monitor({.poison_empty = true, .capture_dir = folder});

  std::atomic<int64_t> next{0};
  double early_mib = 0;
  const auto work = [&] {
    for (int64_t id = next++; id < requests; id = next++) {
      const int64_t sent = 4 + id % 8;
      monitor.run("request " + std::to_string(id),
                  [&] { return model.serve(sent, id == faulty ? sent + 2 : sent); });
      if (id == requests / 10) early_mib = resident_mib();
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) threads.emplace_back(work);
  for (std::thread& thread : threads) thread.join();
  const double late_mib = resident_mib();

  std::cout << monitor.watched() << " requests; " << early_mib
            << " MiB resident after a tenth of them, " << late_mib << " MiB after all\n\n";
  const halfwatch::Report report = monitor.report();
  if (report.findings().size() != 1) {
    std::cout << report;
    return 1;
  }
  const halfwatch::Finding& finding = report.findings()[0];
  const halfwatch::Replay replay = halfwatch::replay(finding.capture);
  std::cout << replay << "\nTo do that in another process: halfwatch replay " << finding.capture
            << '\n';
  const bool named = finding.label == "request " + std::to_string(faulty) &&
                     finding.kind == halfwatch::Kind::uninitialized;
  return named && replay.reproduced ? 0 : 1;
}
