#include "shadow/part_call.h"

#include <ATen/ops/empty.h>

#include <chrono>
#include <numeric>

#include "naming/host.h"
#include "scan/tensor.h"
#include "shadow/replay.h"

namespace halfwatch::detail {
namespace {

void adapt_numbers(const PartCall& call, std::vector<c10::IValue>& args) {
  for (size_t i = 0; i < args.size(); ++i) {
    const Parameter& parameter = call.step.op->parameters[i];
    c10::IValue& arg = args[i];
    if (arg.isDevice()) arg = call.device;
    const std::optional<double> given =
        parameter.number || arg.isTensor() ? number_in(arg) : std::nullopt;
    if (!given) continue;
    const bool widens = call.limit != nullptr && parameter.handling.any(Handling::limit) &&
                        std::abs(*given) >= kAtLimit * call.limit->max;
    const double value = call.literal ? call.literal(*given) : widens ? *given * kWiden : *given;
    if (value != *given)
      arg = arg.isTensor() ? c10::IValue(at::empty({}, at::kDouble).fill_(value)) : value;
  }
}

std::vector<c10::IValue> arguments_for(const PartCall& call, const Split& split,
                                       std::span<const at::Tensor> operands, int64_t count) {
  const Op& op = *call.step.op;
  return wide_arguments(
      call.step, call.dtype, [&](const Value* input, const at::Tensor& given, size_t place) {
        const bool partial = input != nullptr && split.way == Split::Way::folded;
        const at::ScalarType dtype =
            given.is_floating_point() || partial ? call.dtype : given.scalar_type();
        if (input == nullptr) {
          const auto options = at::device(call.device).dtype(dtype);
          if (split.output.shared) return at::empty(given.sizes(), options);
          // An `out` is resized.
          return at::empty({place == 0 && op.parameters[0].written ? count : 0}, options);
        }
        const at::Tensor& values = operands[input - call.step.inputs.data()];
        if (!values.defined()) return given;  // the split leaves it out
        return values.to(dtype, /*non_blocking=*/false, /*copy=*/op.parameters[place].written);
      });
}

}  // namespace

void stop_if_interrupted(const Op& op) {
  // To ask takes the host language's lock, for which another thread may make this one wait.
  constexpr std::chrono::milliseconds kBetweenQuestions(100);
  thread_local std::chrono::steady_clock::time_point next;
  if (host() == nullptr || std::chrono::steady_clock::now() < next) return;
  if (host()->interrupted()) throw NoReplay(Obstacle::interrupted, &op);
  next = std::chrono::steady_clock::now() + kBetweenQuestions;
}

bool is_bound(const Step& step, const Value& input) {
  return input.numel == 1 && step.handling(input).any(Handling::limit);
}

at::Tensor PartCall::operator()(const Split& split, std::span<const at::Tensor> operands,
                                const Selection& parts) const {
  if (split.way == Split::Way::copy) {
    return output.floating()           ? operands[0]
           : output.dtype == at::kBool ? operands[0].ne(0).to(at::kDouble)
                                       : operands[0].trunc();
  }
  try {
    std::vector<c10::IValue> args = arguments_for(*this, split, operands, parts.count);
    adapt_numbers(*this, args);
    if (split.adapt) {
      std::vector<int64_t> in_a_row(parts.listed.empty() ? parts.count : 0);
      std::iota(in_a_row.begin(), in_a_row.end(), parts.first);
      split.adapt(args, parts.listed.empty() ? in_a_row : parts.listed);
    }
    const std::vector<at::Tensor> results = step.model().run(*step.op, args);
    const size_t ordinal = split.by_item ? 0 : output.position;
    if (ordinal >= results.size() || !is_plain(results[ordinal]) ||
        results[ordinal].numel() != parts.count * split.output.inner_size()) {
      return {};
    }
    return results[ordinal].to(at::kDouble).contiguous();
  } catch (const std::exception& error) {
    if (host() != nullptr && host()->raise_again(error))
      throw NoReplay(Obstacle::interrupted, step.op);
    return {};
  }
}

}  // namespace halfwatch::detail
