#include <ATen/Parallel.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/halfwatch.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/serialization/import.h>

#include "encoder.h"
#include "ratios.h"

namespace {

using Forward = std::function<at::Tensor()>;

bench::Variant plain(const Forward& forward) {
  return {"plain", [=] { forward(); }};
}

bench::Variant watched(std::string name, const Forward& forward,
                       const halfwatch::Modules& model = {}) {
  return {std::move(name), [=] { halfwatch::run(forward, {.model = model}); }};
}

/// A watch whose ops reach the hook, and are neither scanned nor recorded.
bench::Variant hook_alone(const Forward& forward) {
  return {"hook_alone", [=] {
            const halfwatch::Watch watch;
            const auto frame = halfwatch::detail::enter_unheard();
            forward();
            halfwatch::detail::leave(frame);
          }};
}

/// A healthy model whose time goes into dispatching small ops.
example::Encoder tiny() { return example::make_encoder({.layers = 3, .outlier = 1}, at::kHalf); }

/// The t5-small encoder that script_t5.py wrote to the folder in HALFWATCH_T5.
struct T5 {
  T5(at::ScalarType dtype, int64_t tokens) {
    const char* folder = std::getenv("HALFWATCH_T5");  // NOLINT(concurrency-mt-unsafe)
    if (folder == nullptr) throw std::runtime_error("HALFWATCH_T5 is not set: use make bench");
    at::set_num_threads(1);
    module = torch::jit::load(std::filesystem::path(folder) / "t5.pt");
    module.to(dtype);
    forward = [this, ids = at::randint(32000, {1, tokens})] {
      const c10::InferenceMode inference;
      return module.forward({ids}).toTensor();
    };
  }

  torch::jit::Module module;
  Forward forward;
};

void t5_small(benchmark::State& state, at::ScalarType dtype) {
  const T5 t5(dtype, state.range(0));
  bench::ratios(state, {plain(t5.forward), watched("watched", t5.forward),
                        watched("named", t5.forward, t5.module), hook_alone(t5.forward)});
}

void t5_remedies(benchmark::State& state) {
  const T5 half(at::kHalf, state.range(0));
  const T5 brain(at::kBFloat16, state.range(0));
  const halfwatch::Modules modules = half.module;
  const halfwatch::Plan plan = halfwatch::find_plan(
      half.forward, {.watch = {.model = modules}, .progress = [](std::string_view) {}});
  const auto planned = [&] {
    const halfwatch::Apply guard(plan, modules);
    half.forward();
  };
  const auto seconds =
      bench::ratios(state, {plain(half.forward),
                            {"planned", planned},
                            {"bf16", [&] { brain.forward(); }},
                            {"compare", [&] { halfwatch::compare(brain.forward); }}});
  state.counters.erase("compare/plain");
  state.counters.erase("bf16/plain");
  state.counters["compare/bf16"] = seconds[3] / seconds[2];
  state.counters["entries"] = static_cast<double>(plan.size());
  state.counters["passes"] = plan.passes;
}

void tiny_model(benchmark::State& state) {
  at::set_num_threads(1);
  const example::Encoder model = tiny();
  const Forward forward = [&, ids = example::make_ids(8)] { return model.forward(ids); };
  const c10::InferenceMode inference;
  bench::ratios(state, {plain(forward), watched("watched", forward),
                        watched("named", forward, model.modules), hook_alone(forward)});
  state.counters["ops"] = static_cast<double>(halfwatch::run(forward).report.counts().ops);
}

Forward additions(int64_t count) {
  return [count, x = at::ones({64}, at::kHalf)] {
    const c10::InferenceMode inference;
    at::Tensor sum;
    for (int64_t i = 0; i < count; ++i) sum = x.add(x);
    return sum;
  };
}

/// One watch over that many ops.
void per_op(benchmark::State& state) {
  const Forward forward = additions(state.range(0));
  const auto seconds = bench::ratios(state, {plain(forward), watched("watched", forward)});
  state.counters["added_ns_per_op"] =
      (seconds[1] - seconds[0]) * 1e9 / static_cast<double>(state.range(0));
}

/// The host's share of an op whose statistics come as late as a GPU's, with the CPU's scan in the
/// place of a launch.
void late_per_op(benchmark::State& state, bool encoder) {
  at::set_num_threads(1);
  const example::Encoder model = tiny();
  const Forward passes = [&, ids = example::make_ids(8)] {
    const c10::InferenceMode inference;
    for (int i = 0; i < 11; ++i) model.forward(ids);
    return model.forward(ids);
  };
  const Forward forward = encoder ? passes : additions(1000);
  halfwatch::detail::delay_scans(32);
  const auto seconds = bench::ratios(state, {plain(forward), watched("late", forward)});
  state.counters["added_ns_per_op"] =
      (seconds[1] - seconds[0]) * 1e9 /
      static_cast<double>(halfwatch::run(forward).report.counts().ops);
  halfwatch::detail::delay_scans(0);
}

void sampling(benchmark::State& state) {
  at::set_num_threads(1);
  const example::Encoder model = tiny();
  const Forward forward = [&, ids = example::make_ids(8)] { return model.forward(ids); };
  const c10::InferenceMode inference;
  halfwatch::Monitor monitor({}, 100);
  bench::ratios(state,
                {{"plain", bench::times(100, forward)},
                 {"one_in_100", bench::times(100, [&] { monitor.run("request", forward); })}});
}

/// Must come first: it times the same ops before and after the hook is registered.
void not_watching(benchmark::State& state) {
  const Forward forward = additions(1000);
  const auto fastest = [&] {
    double least = 1e9;
    for (int i = 0; i < 1000; ++i) {
      const auto start = std::chrono::steady_clock::now();
      forward();
      least = std::min(
          least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    }
    return least;
  };
  while (state.KeepRunning()) {
    fastest();
    const double before = fastest();
    halfwatch::run(forward);
    state.counters["hooked/never_hooked"] = fastest() / before;
  }
}

void few_tokens(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgName("tokens")->Arg(16)->Iterations(120)->Unit(benchmark::kMillisecond);
}

void many_tokens(benchmark::internal::Benchmark* benchmark) {
  benchmark->ArgName("tokens")->Arg(128)->Iterations(24)->Unit(benchmark::kMillisecond);
}

BENCHMARK(not_watching)->Iterations(1);
BENCHMARK_CAPTURE(t5_small, fp32, at::kFloat)->Apply(few_tokens);
BENCHMARK_CAPTURE(t5_small, fp32, at::kFloat)->Apply(many_tokens);
BENCHMARK_CAPTURE(t5_small, bf16, at::kBFloat16)->Apply(few_tokens);
BENCHMARK_CAPTURE(t5_small, bf16, at::kBFloat16)->Apply(many_tokens);
BENCHMARK_CAPTURE(t5_small, fp16_failing, at::kHalf)->Apply(few_tokens);
BENCHMARK_CAPTURE(t5_small, fp16_failing, at::kHalf)->Apply(many_tokens);
BENCHMARK(t5_remedies)
    ->ArgName("tokens")
    ->Arg(16)
    ->Arg(128)
    ->Iterations(8)
    ->Unit(benchmark::kMillisecond);
BENCHMARK(tiny_model)->Iterations(3000)->Unit(benchmark::kMicrosecond);
BENCHMARK(per_op)->Arg(1000)->Iterations(500)->Unit(benchmark::kMillisecond);
BENCHMARK(per_op)->Arg(100000)->Arg(1000000)->Iterations(5)->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(late_per_op, additions, false)->Iterations(1000)->Unit(benchmark::kMillisecond);
BENCHMARK_CAPTURE(late_per_op, encoder, true)->Iterations(200)->Unit(benchmark::kMillisecond);
BENCHMARK(sampling)->Iterations(300)->Unit(benchmark::kMillisecond);

}  // namespace
