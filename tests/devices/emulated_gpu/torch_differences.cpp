#include "torch_differences.h"

#include <ATen/ATen.h>

namespace emulated {
namespace {

constexpr std::string_view kAttention = "aten::_scaled_dot_product_efficient_attention";

std::optional<at::Tensor> bias_in(const c10::IValue& arg) {
  return arg.isTensor() && arg.toTensor().defined() ? std::optional(arg.toTensor()) : std::nullopt;
}

/// Its logsumexp has a multiple of 32 rows, and nothing writes the seed or the offset.
torch::jit::Stack attention(const torch::jit::Stack& args) {
  const auto [output, sums] = at::_scaled_dot_product_flash_attention_for_cpu(
      args[0].toTensor(), args[1].toTensor(), args[2].toTensor(), args[5].toDouble(),
      args[6].toBool(), bias_in(args[3]), args[7].toOptional<double>());
  const at::Tensor padded = at::constant_pad_nd(sums, {0, -sums.size(2) & 31}, HUGE_VAL);
  return {output, args[4].toBool() ? padded : padded.slice(2, 0, 0), at::empty({}, at::kLong),
          at::empty({}, at::kLong)};
}

torch::jit::Stack attention_backward(const torch::jit::Stack& args) {
  const auto tensor = [&](size_t i) { return args[i].toTensor(); };
  const auto [query, key, value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
      tensor(0), tensor(1), tensor(2), tensor(3), tensor(5),
      tensor(6).slice(2, 0, tensor(1).size(2)), args[9].toDouble(), args[11].toBool(),
      bias_in(args[4]), args[12].toOptional<double>());
  return {query, key, value, at::Tensor()};
}

at::Tensor product_summed_in_fp16(const at::Tensor& left, const at::Tensor& right) {
  at::Tensor sum = left.new_zeros({left.size(0), right.size(1)});
  for (int64_t i = 0; i < left.size(1); ++i) sum += left.select(1, i).outer(right[i]);
  return sum;
}

/// A kernel cannot throw, so the op returns something all the same.
bool run_asserting(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  torch::jit::Stack args = stack;
  try {
    op.callBoxed(stack);
    return true;
  } catch (const c10::Error&) {
    for (c10::IValue& arg : args) {
      if (arg.isTensor()) arg = at::full_like(arg.toTensor(), arg.toTensor().is_floating_point());
    }
    op.callBoxed(stack = args);
    return false;
  }
}

}  // namespace

bool only_on_cuda(const std::string& op) { return op.starts_with(kAttention); }

bool run_kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const std::string name = c10::toString(op.operator_name());
  if (only_on_cuda(name)) {
    stack = name == kAttention ? attention(stack) : attention_backward(stack);
  } else if (name == "aten::mm" && stack[0].toTensor().scalar_type() == at::kHalf &&
             at::globalContext().allowFP16AccumulationCuBLAS()) {
    stack = {product_summed_in_fp16(stack[0].toTensor(), stack[1].toTensor())};
  } else if (name == "aten::_softmax" && stack[2].toBool()) {  // half_to_float
    stack = {stack[0].toTensor().softmax(stack[1].toInt(), at::kFloat)};
  } else if (name == "aten::multinomial" || name == "aten::index_select") {
    return run_asserting(op, stack);
  } else {
    op.callBoxed(stack);
  }
  return true;
}

}  // namespace emulated
