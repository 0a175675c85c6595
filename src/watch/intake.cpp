#include "watch/intake.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>

#include "naming/host.h"
#include "scan/backend.h"
#include "scan/tensor.h"
#include "torch_private/autograd.h"
#include "torch_private/no_hook.h"
#include "verdict/observed.h"
#include "watch/scatter.h"
#include "watch/writes.h"

namespace halfwatch::detail {
namespace {

/// Integers and booleans are followed too, but only in plain memory.
Readable followed(const at::Tensor& tensor) {
  if (!is_exact(tensor)) return readable(tensor);
  return {is_plain(tensor) ? tensor : at::Tensor()};
}

/// What an output that is on its way from a GPU to the host is a copy of, if it is one.
const Value* source_on_gpu(const Step& step, const Value& output) {
  if (on_gpu(output) || std::ranges::none_of(step.inputs, on_gpu) ||
      !step.op->copies_later(step.args))
    return nullptr;
  const auto* source = std::ranges::find_if(
      step.inputs, [&](const Value& input) { return on_gpu(input) && step.feeds(input, output); });
  return source != step.inputs.end() ? source : nullptr;
}

void name_weight(Storage& storage, const at::Tensor& tensor, const Compiled& kernel) {
  for (const auto& [memory, name] : kernel.weights) {
    if (memory == storage_of(tensor)) storage.weight = name;
  }
}

}  // namespace

std::optional<at::ScalarType> autocast_dtype() {
  for (const at::DeviceType device : {backend::kType, at::kCPU}) {
    if (at::autocast::is_autocast_enabled(device)) return at::autocast::get_autocast_dtype(device);
  }
  return std::nullopt;
}

Fp16Sums fp16_sums_of(const Op& op, at::ScalarType output, c10::Device device) {
  const at::Context& context = at::globalContext();
  if (!device.is_cuda() || output != at::kHalf || !op.uses_blas())
    return {.attention = context.allowFP16BF16ReductionMathSDP()};
  return {context.allowFP16ReductionCuBLAS() ==
              at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK,
          context.allowFP16AccumulationCuBLAS()};
}

void Intake::adopt(const c10::IValue& filled) {
  for_each_tensor(filled, [&](const at::Tensor& tensor) {
    const Storage* storage = watch_.storages.find(tensor);
    if (storage == nullptr || storage->tainted()) return;
    watch_.storages.erase(tensor);
    watch_.storages[tensor]->last_write = watch_.serial;
  });
}

void Intake::loaded(const at::Tensor& tensor) {
  if (is_plain(tensor) && watch_.storages.find(tensor) == nullptr)
    watch_.storages[tensor]->last_write = watch_.serial;
}

void Intake::read_inputs(Step& step) {
  const Op& op = *step.op;
  step.serial = ++watch_.serial;
  step.training_step = watch_.training_step;
  step.compiled = step.frame->compiled != nullptr;
  if (step.compiled) step.caller = step.frame->compiled->caller;
  step.allocates = op.is(kAllocates);
  step.collective = op.is(kCollective);
  if (step.collective) return;
  step.backward = in_backward();
  // Its step may run a closure, with the forward and backward passes in it.
  if (watch_.optimizer && op.is(kMutates) && !step.backward && !c10::GradMode::is_enabled())
    step.optimizer = watch_.optimizer;
  if (watch_.shortcuts && watch_.analysis == nullptr && watch_.options.capture_dir.empty())
    step.scattered = scattered_argument(op, step.args);
  std::pair<size_t, size_t> next{0, 0};  // an argument, and the place in its list
  for_each_input(op, step.args, [&](const at::Tensor& tensor, size_t position) {
    const size_t item = next.first == position ? next.second : 0;
    next = {position, item + 1};
    if (is_wrapped_number(tensor) || step.allocates) return;
    at::Tensor values = followed(tensor).tensor;
    step.opaque |= !values.is_same(tensor) || tensor.is_complex();
    if (!values.defined() || values.numel() == 0) return;
    const std::shared_ptr<Storage>& storage = watch_.storages[values];
    Value& input = step.inputs.emplace_back(std::move(values), storage, position, item);
    if (step.compiled) name_weight(*storage, input.tensor, *step.frame->compiled);
    if (on_gpu(input)) watch_.gpu = input.device;
    storage->last_use = step.serial;
    if (!input.floating()) return;
    if (step.scattered || !needs_first_scan(op, position, input.tensor, storage.get())) return;
    watch_.scanner.submit(input.tensor, input.ticket, stream_of(step));
    storage->first_scan = {input.offset, input.numel};
  });
  if (!watch_.options.capture_dir.empty()) step.autocast = autocast_dtype();
  if (op.is(kMutates)) before_write(watch_, step);
}

void Intake::add_output(Step& step, const at::Tensor& tensor, size_t ordinal) {
  auto [values, why_not] = followed(tensor);
  step.opaque |= !values.is_same(tensor) || tensor.is_complex();
  if (why_not != nullptr) {
    if (!has_no_values(tensor) && !step.allocates)
      watch_.builder.unobserved(step.op->name, why_not);
    return;
  }
  if (!values.defined() || values.numel() == 0) return;
  const std::shared_ptr<Storage>& storage = watch_.storages[values];
  Value& output = step.outputs.emplace_back(std::move(values), storage, ordinal);
  output.output = true;
  step.differentiated |= tensor.requires_grad();
  if (step.compiled) name_weight(*storage, output.tensor, *step.frame->compiled);
  if (on_gpu(output)) watch_.gpu = output.device;
  if (!step.op->is(kMutates | kCollective) || (step.compiled && output.whole))
    storage->made_at = step.serial;
  output.arriving = source_on_gpu(step, output) != nullptr;
  storage->begin_write(step.serial, output.whole && !step.scattered, step.collective);
}

void Intake::read_outputs(Step& step, const Call& call) {
  const Op& op = *step.op;
  if (step.collective) {
    for (const at::Tensor& tensor : Collectives::targets(call)) {
      for (const at::Tensor& part : plain_parts(tensor)) {
        if (!is_exact(part)) add_output(step, part, step.outputs.size());
      }
    }
    for (const Value& output : step.outputs) throw_if_capturing(output.tensor);
    if (!watch_.builder.data.rank) watch_.builder.data.rank = rank_in(call.args);
    return collectives.started(call, step);
  }
  for_each_output(op, step.args, call.results, [&](const at::Tensor& tensor, size_t ordinal) {
    if (op.is(kCustom) || !is_view(op, step.args, tensor)) add_output(step, tensor, ordinal);
  });
  const auto counts = [&](const Value& output) {
    return output.floating() || (output.dtype != at::kBool && !step.float_inputs().empty());
  };
  if (!step.allocates && std::ranges::any_of(step.outputs, counts)) {
    step.index = ++watch_.builder.data.counts.ops;
    step.fp16_sums = fp16_sums_of(op, step.outputs[0].dtype, step.outputs[0].device);
  }
}

void Intake::scan_outputs(Step& step) {
  step.excluded = watch_.builder.filters() && watch_.builder.excludes(*step.op, step.scope);
  // A suspect value is followed even through an op that is left out.
  const auto suspect = [](const Value& input) { return input.storage->tainted(); };
  if (step.excluded && watch_.backlog.empty() && std::ranges::none_of(step.inputs, suspect)) return;
  for (Value& output : step.float_outputs()) {
    if (output.arriving) {
      const NoHookGuard no_hook;
      const at::Tensor& source = source_on_gpu(step, output)->tensor;
      throw_if_capturing(source, stream_of(step));
      const at::Tensor sent = source.to(output.dtype);
      watch_.scanner.submit(step.opaque ? sent : sent.expand(output.shape), output.ticket,
                            stream_of(step));
    } else {
      watch_.scanner.submit(step.scattered ? step.inputs.back().tensor : output.tensor,
                            output.ticket, stream_of(step));
    }
  }
  if (on_gpu(step.outputs[0])) scan_rows_ahead(step, watch_.scanner);
}

void Intake::mark_done(Step& step) {
  if (!watch_.gpu || step.outputs.empty() || step.allocates) return;
  // It is analyzed at once, on its own stream, which may never give another answer.
  if (step.op->is(kAsserts) && watch_.backlog.empty() && Backlog::ready(step)) return;
  const auto scanned_there = [](const Value& output) {
    return output.ticket.pool != nullptr && (on_gpu(output) || output.arriving);
  };
  if (std::ranges::any_of(step.outputs, scanned_there)) return;
  const Value* value = std::ranges::find_if(step.outputs, on_gpu);
  if (value == step.outputs.end()) value = std::ranges::find_if(step.inputs, on_gpu);
  if (value == step.inputs.end() ||
      (step.excluded && step.outputs[0].floating() && !step.outputs[0].arriving))
    return;
  watch_.scanner.fence(value->device, step.done, stream_of(step));
}

}  // namespace halfwatch::detail
