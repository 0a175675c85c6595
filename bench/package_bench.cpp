#include <ATen/Parallel.h>
#include <ATen/ops/randint.h>
#include <halfwatch/halfwatch.h>
#include <malloc.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include "ratios.h"

namespace {

/// The flan-t5-small encoders that export_packages.py wrote to the folder in HALFWATCH_PACKAGES.
void package(benchmark::State& state, const std::string& dtype) {
  const char* folder = std::getenv("HALFWATCH_PACKAGES");  // NOLINT(concurrency-mt-unsafe)
  if (folder == nullptr) throw std::runtime_error("HALFWATCH_PACKAGES is not set: use make bench");
  at::set_num_threads(1);
  // Whether glibc gives a pass's memory back, to fault it in again, is down to the state of its
  // heap. NOLINTBEGIN(concurrency-mt-unsafe)
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
  mallopt(M_MMAP_THRESHOLD, 1 << 24);
  // NOLINTEND(concurrency-mt-unsafe)
  const std::string stem = std::filesystem::path(folder) / dtype;
  torch::inductor::AOTIModelPackageLoader stock(stem + "-stock.pt2");
  torch::inductor::AOTIModelPackageLoader probed(stem + "-probed.pt2");
  const std::vector<at::Tensor> inputs{at::randint(32000, {1, state.range(0)})};
  const auto forward = [&] { return probed.run(inputs); };
  const auto [outputs, report] = halfwatch::run(forward);
  if (!report.ok() || !outputs[0].equal(stock.run(inputs)[0]))
    throw std::runtime_error("the probed package is not ok, or not the stock one to the bit");
  bench::ratios(state, {{"stock", [&] { stock.run(inputs); }},
                        {"probed", forward},
                        {"watched", [&] { halfwatch::run(forward); }}});
  state.counters["ops"] = static_cast<double>(report.counts().ops);
}

void lengths(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgName("tokens")->Arg(16)->Arg(128)->Iterations(60)->Unit(benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(package, fp32, "fp32")->Apply(lengths);
BENCHMARK_CAPTURE(package, bf16, "bf16")->Apply(lengths);

}  // namespace
