#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/zeros.h>
#include <cuda_runtime_api.h>
#include <halfwatch/halfwatch.h>
#include <torch/library.h>

#include "encoder.h"
#include "ratios.h"
#include "read.h"

namespace {

std::function<void()> to_the_end(std::function<void()> work) {
  return [work = std::move(work)] {
    work();
    if (cudaDeviceSynchronize() != cudaSuccess) throw std::runtime_error("a CUDA kernel failed");
  };
}

bool has_gpu(benchmark::State& state) {
  if (!at::hasCUDA()) state.SkipWithError("no GPU");
  return at::hasCUDA();
}

/// "read/scan" is the scan's bandwidth as a share of a plain read kernel's.
void scan(benchmark::State& state, at::ScalarType dtype) {
  if (!has_gpu(state)) return;
  constexpr int kRounds = 20;
  const int64_t bytes = state.range(0) << 20;
  const at::Tensor x = at::randn({bytes / 2}, at::TensorOptions(dtype).device(at::kCUDA));
  const auto scans = [&] {
    halfwatch::Watch watch;
    for (int i = 0; i < kRounds; ++i)
      watch.record("x", halfwatch::Buffer{x.const_data_ptr(), dtype, x.numel(), 0});
  };
  const auto seconds = bench::ratios(
      state, {{"scan", to_the_end(scans)},
              {"read", to_the_end(bench::times(
                           kRounds, [&] { bench::read_all_on_gpu(x.const_data_ptr(), bytes); }))},
              {"aminmax", to_the_end(bench::times(kRounds, [&] { at::aminmax(x); }))}});
  state.counters["GB/s"] = static_cast<double>(bytes * kRounds) / seconds[0] / 1e9;
}

// The usual checker, on a dispatch key of its own: isfinite().all().item() after every op.
constexpr c10::DispatchKey kChecker = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

void check_each_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard hidden(kChecker);
  op.callBoxed(stack);
  const auto& returns = op.schema().returns();
  if (returns.size() != 1 || returns[0].alias_info() != nullptr || !stack->back().isTensor())
    return;
  const at::Tensor& output = stack->back().toTensor();
  if (output.is_floating_point()) benchmark::DoNotOptimize(output.isfinite().all().item<bool>());
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&check_each_op>());
}

void forward(benchmark::State& state, example::EncoderConfig config, int64_t tokens) {
  if (!has_gpu(state)) return;
  const example::Encoder model = example::make_encoder(config, at::kHalf, at::kCUDA);
  const at::Tensor ids =
      example::make_ids(tokens).view({-1, std::min<int64_t>(tokens, 256)}).to(at::kCUDA);
  const c10::InferenceMode inference;
  const auto call = [&] { return model.forward(ids); };
  const auto checked = [&] {
    const c10::impl::IncludeDispatchKeyGuard on(kChecker);
    call();
  };
  if (!halfwatch::run(call).report.ok()) return state.SkipWithError("the model is not healthy");
  bench::ratios(state, {{"plain", to_the_end(call)},
                        {"watched", to_the_end([&] { halfwatch::run(call); })},
                        {"isfinite", to_the_end(checked)}});
}

/// One token at a time through attention over a cache, of which each step writes one row.
void decode(benchmark::State& state) {
  if (!has_gpu(state)) return;
  constexpr int64_t kHeads = 32;
  constexpr int64_t kHeadWidth = 128;
  constexpr int64_t kWidth = kHeads * kHeadWidth;
  constexpr int64_t kPrompt = 256;
  constexpr int64_t kSteps = 32;
  const int64_t capacity = state.range(0);
  const c10::InferenceMode inference;
  const auto options = at::TensorOptions(at::kHalf).device(at::kCUDA);
  const at::Tensor weight = at::randn({kWidth, 3 * kWidth}, options) / 64;
  const at::Tensor first = at::randn({1, kWidth}, options);
  const at::Tensor cache = at::zeros({2, kHeads, capacity, kHeadWidth}, options);
  cache.narrow(2, 0, kPrompt).normal_();
  const at::Tensor positions = at::arange(capacity, options.dtype(at::kLong));
  const auto call = [&] {
    at::Tensor x = first;
    for (int64_t past = kPrompt; past < kPrompt + kSteps; ++past) {
      const at::Tensor qkv = x.matmul(weight).view({3, kHeads, 1, kHeadWidth});
      cache.index_copy_(2, positions.narrow(0, past, 1), qkv.narrow(0, 1, 2));
      const at::Tensor seen = cache.narrow(2, 0, past + 1);
      const at::Tensor scores = qkv[0].matmul(seen[0].mT()) / 16;
      x = first + scores.softmax(-1).matmul(seen[1]).view({1, kWidth});
    }
    return x;
  };
  if (!halfwatch::run(call).report.ok()) return state.SkipWithError("the model is not healthy");
  bench::ratios(
      state, {{"plain", to_the_end(call)}, {"watched", to_the_end([&] { halfwatch::run(call); })}});
}

constexpr example::EncoderConfig kLarge{.width = 4096, .heads = 32, .layers = 2, .outlier = 1};
constexpr example::EncoderConfig kTiny{.layers = 3, .outlier = 1};

BENCHMARK_CAPTURE(scan, fp16, at::kHalf)->ArgName("MiB")->Arg(256)->Arg(2048)->Iterations(15);
BENCHMARK_CAPTURE(scan, bf16, at::kBFloat16)->ArgName("MiB")->Arg(256)->Arg(2048)->Iterations(15);
BENCHMARK_CAPTURE(forward, compute_bound, kLarge, 8192)->Iterations(30);
BENCHMARK_CAPTURE(forward, launch_bound, kTiny, 8)->Iterations(600);
BENCHMARK(decode)->ArgName("capacity")->Arg(512)->Arg(32768)->Iterations(50);

}  // namespace
