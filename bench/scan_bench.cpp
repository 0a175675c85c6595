#include <ATen/Parallel.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/randn.h>
#include <halfwatch/stats.h>

#include "ratios.h"
#include "read.h"

namespace {

/// One thread. "read/scan" is the scan's speed as a share of a plain read's.
void scan(benchmark::State& state, at::ScalarType dtype, bool half_zeros) {
  at::set_num_threads(1);
  const int64_t bytes = state.range(0) << 10;
  at::Tensor x = at::randn({bytes / 2}).to(dtype);
  if (half_zeros) x = x.relu();
  const int64_t rounds = std::max<int64_t>(1, (64 << 20) / bytes);
  const int64_t slow_rounds = std::max<int64_t>(1, rounds / 32);
  const auto seconds = bench::ratios(
      state,
      {{"scan", bench::times(rounds, [&] { benchmark::DoNotOptimize(halfwatch::stats(x)); })},
       {"read",
        bench::times(
            rounds, [&] { benchmark::DoNotOptimize(bench::read_all(x.const_data_ptr(), bytes)); })},
       {"aminmax", bench::times(slow_rounds, [&] { at::aminmax(x); })}});
  state.counters["aminmax/scan"].value *=
      static_cast<double>(rounds) / static_cast<double>(slow_rounds);
  state.counters["scan_us"] = seconds[0] * 1e6 / static_cast<double>(rounds);
  state.counters["GB/s"] = static_cast<double>(bytes * rounds) / seconds[0] / 1e9;
}

void sizes(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgName("KiB")->Arg(32)->Arg(512)->Arg(8192)->Arg(524288)->Iterations(15)->Unit(
      benchmark::kMillisecond);
}

BENCHMARK_CAPTURE(scan, fp16, at::kHalf, false)->Apply(sizes);
BENCHMARK_CAPTURE(scan, bf16, at::kBFloat16, false)->Apply(sizes);
BENCHMARK_CAPTURE(scan, fp16_half_zeros, at::kHalf, true)->Apply(sizes);

}  // namespace
