#include <ATen/Context.h>
#include <ATen/ops/aminmax.h>
#include <ATen/ops/randn.h>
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

constexpr example::EncoderConfig kLarge{.width = 4096, .heads = 32, .layers = 2, .outlier = 1};
constexpr example::EncoderConfig kTiny{.layers = 3, .outlier = 1};

BENCHMARK_CAPTURE(scan, fp16, at::kHalf)->ArgName("MiB")->Arg(256)->Arg(2048)->Iterations(15);
BENCHMARK_CAPTURE(scan, bf16, at::kBFloat16)->ArgName("MiB")->Arg(256)->Arg(2048)->Iterations(15);
BENCHMARK_CAPTURE(forward, compute_bound, kLarge, 8192)->Iterations(30);
BENCHMARK_CAPTURE(forward, launch_bound, kTiny, 8)->Iterations(600);

}  // namespace
