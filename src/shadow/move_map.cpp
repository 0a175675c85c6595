#include "shadow/move_map.h"

#include <ATen/ops/empty.h>

#include <numeric>

#include "scan/tensor.h"
#include "shadow/replay.h"

namespace halfwatch::detail {

int64_t MoveMap::bytes(const Step& step, const Value& output) {
  int64_t elements = step.op->parameters[0].written ? 0 : output.numel;
  for (const Value& input : step.float_inputs()) elements += input.numel;
  return elements * int64_t{sizeof(float)};
}

std::optional<MoveMap> MoveMap::of(const Step& step, const Value& output,
                                   c10::function_ref<at::Tensor(const Value&)> host) {
  MoveMap map;
  std::vector<int64_t>& firsts = map.firsts_;
  for (const Value& input : step.inputs)
    firsts.push_back(firsts.back() + (input.floating() ? input.numel : 0));
  const auto args =
      wide_arguments(step, at::kFloat, [&](const Value* input, const at::Tensor& given, size_t) {
        if (input != nullptr && !input->floating()) return host(*input);
        if (input == nullptr)
          return at::empty(given.sizes(),
                           given.is_floating_point() ? at::kFloat : given.scalar_type());
        const at::Tensor numbers = at::empty(given.sizes(), at::kInt);
        auto* const first = numbers.mutable_data_ptr<int32_t>();
        std::iota(first, first + input->numel,
                  static_cast<int32_t>(firsts[input - step.inputs.data()]));
        return numbers.view(at::kFloat);
      });
  const std::vector<at::Tensor> results = try_op(*step.op, args);
  if (results.size() != 1 || !is_plain(results[0]) || results[0].scalar_type() != at::kFloat ||
      results[0].numel() != output.numel) {
    return std::nullopt;
  }
  map.moved_ = results[0].cpu().contiguous();
  map.numbers_ = map.moved_.const_data_ptr<float>();
  return map;
}

}  // namespace halfwatch::detail
