// From a call's tensors to a step's values, and their scans.

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/graph_task.h>

#include "core/quiet.h"
#include "naming/host.h"
#include "scan/backend.h"
#include "scan/tensor.h"
#include "verdict/rows.h"
#include "watch/scatter.h"
#include "watch/session.h"

namespace halfwatch::detail {
namespace {

constexpr size_t kMostUntracked = 4096;

/// Integers and booleans are followed too, but only in plain memory.
Readable followed(const at::Tensor& tensor) {
  if (!is_exact(tensor)) return readable(tensor);
  return {is_plain(tensor) ? tensor : at::Tensor()};
}

/// What an output that is on its way from a GPU to the host is a copy of, if it is one.
const Value* source_on_gpu(const Step& step, const Value& output) {
  if (on_gpu(output) || !step.op->is(kCasts)) return nullptr;
  const auto flag = step.op->find("non_blocking");
  if (!flag || !step.args[*flag].toBool()) return nullptr;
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

std::optional<at::ScalarType> Session::autocast_dtype() {
  for (const at::DeviceType device : {backend::kType, at::kCPU}) {
    if (at::autocast::is_autocast_enabled(device)) return at::autocast::get_autocast_dtype(device);
  }
  return std::nullopt;
}

Fp16Sums Session::fp16_sums_of(const Op& op, at::ScalarType output, c10::Device device) {
  if (!device.is_cuda() || output != at::kHalf || !op.is(kMixes) || op.is(kPerSample | kBackward))
    return {};
  const at::Context& context = at::globalContext();
  return {context.allowFP16ReductionCuBLAS() ==
              at::CuBLASReductionOption::AllowReducedPrecisionWithSplitK,
          context.allowFP16AccumulationCuBLAS()};
}

/// torch.tensor() has filled memory from empty(), which makes it an input like any other.
void Session::adopt(const c10::IValue& filled) {
  for_each_tensor(filled, [&](const at::Tensor& tensor) {
    const Storage* storage = storages_.find(tensor);
    if (storage == nullptr || storage->suspect()) return;
    storages_.erase(tensor);
    storages_[tensor]->last_write = serial_;
  });
}

/// Nothing may be launched or waited for while a stream records a graph.
void Session::throw_if_capturing(const at::Tensor& tensor, std::optional<void*> stream) {
  if (tensor.device().type() == backend::kType && backend::capturing(tensor.device(), stream))
    throw Error(backend::kCaptured);
}

void Session::package_ran() {
  if (!std::exchange(package_seen_, true)) ledger.unobserved(kPackage, kInsidePackage);
}

void Session::read_inputs(Step& step) {
  const Op& op = *step.op;
  step.serial = ++serial_;
  step.compiled = step.frame->compiled != nullptr;
  if (step.compiled) step.caller = step.frame->compiled->caller;
  if (op.is(kCollective)) return;
  step.backward = torch::autograd::get_current_graph_task_id() != -1;
  if (op.is(kScatters) && shortcuts && analysis_ == nullptr && options.capture_dir.empty())
    step.scattered = scattered_argument(op, step.args);
  std::pair<size_t, size_t> next{0, 0};  // an argument, and the place in its list
  for_each_input(op, step.args, [&](const at::Tensor& tensor, size_t position) {
    const size_t item = next.first == position ? next.second : 0;
    next = {position, item + 1};
    if (is_wrapped_number(tensor) || op.is(kAllocates)) return;
    at::Tensor values = followed(tensor).tensor;
    step.opaque |= !values.is_same(tensor) || tensor.is_complex();
    if (!values.defined() || values.numel() == 0) return;
    const std::shared_ptr<Storage>& storage = storages_[values];
    Value& input = step.inputs.emplace_back(std::move(values), storage, position, item);
    if (step.compiled) name_weight(*storage, input.tensor, *step.frame->compiled);
    if (on_gpu(input)) gpu_ = input.device;
    const bool first_use = std::exchange(storage->last_use, step.serial) < 0;
    if (!input.floating()) return;
    if (first_use && storage->last_write < 0 && packages_.any() &&
        untracked_inputs_.size() < kMostUntracked && storage_of(input.tensor)->resizable())
      untracked_inputs_.push_back(storage->weak);
    if (step.scattered || !needs_first_scan(op, position, input.tensor, storage.get())) return;
    scanner.submit(input.tensor, input.ticket, stream_of(step));
    storage->first_scan = {input.offset, input.numel};
  });
  if (!options.capture_dir.empty()) step.autocast = autocast_dtype();
  if (op.is(kMutates)) before_write(step);
}

void Session::add_output(Step& step, const at::Tensor& tensor, size_t ordinal) {
  auto [values, why_not] = followed(tensor);
  step.opaque |= !values.is_same(tensor) || tensor.is_complex();
  if (why_not != nullptr) {
    // Loaders build a model on the meta device first. Filling such tensors computes nothing.
    bool computes = !tensor.is_meta();
    for_each_input(*step.op, step.args, [&](const at::Tensor&, size_t) { computes = true; });
    if (computes && !step.op->is(kAllocates)) ledger.unobserved(step.op->name, why_not);
    return;
  }
  if (!values.defined() || values.numel() == 0) return;
  const std::shared_ptr<Storage>& storage = storages_[values];
  Value& output = step.outputs.emplace_back(std::move(values), storage, ordinal);
  output.output = true;
  if (step.compiled) name_weight(*storage, output.tensor, *step.frame->compiled);
  if (on_gpu(output)) gpu_ = output.device;
  if (!step.op->is(kMutates | kCollective) || (step.compiled && output.whole))
    storage->made_at = step.serial;
  output.arriving = source_on_gpu(step, output) != nullptr;
  storage->begin_write(*step.op, step.serial, output.whole && !step.scattered);
}

void Session::read_outputs(Step& step, const Call& call) {
  const Op& op = *step.op;
  if (op.is(kCollective)) {
    for (const at::Tensor& tensor : Collectives::targets(call)) {
      if (!is_exact(tensor)) add_output(step, local_part(tensor), step.outputs.size());
    }
    for (const Value& output : step.outputs) throw_if_capturing(output.tensor);
    if (!ledger.data.rank) ledger.data.rank = Collectives::rank(call);
    return collectives_.started(call, step);
  }
  for_each_output(op, step.args, call.results, [&](const at::Tensor& tensor, size_t ordinal) {
    if (op.is(kCustom) || !is_view(op, step.args, tensor)) add_output(step, tensor, ordinal);
  });
  const auto counts = [&](const Value& output) {
    return output.floating() || (output.dtype != at::kBool && !step.float_inputs().empty());
  };
  if (!op.is(kAllocates) && std::ranges::any_of(step.outputs, counts)) {
    step.index = ++ledger.data.counts.ops;
  }
}

void Session::scan_outputs(Step& step) {
  step.excluded = ledger.filters() && ledger.excludes(*step.op, step.scope);
  // A suspect value is followed even through an op that is left out.
  const auto suspect = [](const Value& input) { return input.storage->suspect(); };
  if (step.excluded && backlog_.empty() && std::ranges::none_of(step.inputs, suspect)) return;
  step.fp16_sums = fp16_sums_of(*step.op, step.outputs[0].dtype, step.outputs[0].device);
  for (Value& output : step.float_outputs()) {
    if (output.arriving) {
      const Quiet quiet;
      const at::Tensor& source = source_on_gpu(step, output)->tensor;
      throw_if_capturing(source, stream_of(step));
      const at::Tensor sent = source.to(output.dtype);
      scanner.submit(step.opaque ? sent : sent.expand(output.shape), output.ticket,
                     stream_of(step));
    } else {
      scanner.submit(step.scattered ? step.inputs.back().tensor : output.tensor, output.ticket,
                     stream_of(step));
    }
  }
  if (on_gpu(step.outputs[0])) scan_rows_ahead(step, scanner);
}

/// A step is judged on another stream than its own, so not before the GPU has run it.
void Session::mark_done(Step& step) {
  if (!gpu_ || step.outputs.empty() || step.op->is(kAllocates)) return;
  // It is judged at once, on its own stream, which may never give another answer.
  if (step.op->is(kAsserts) && backlog_.empty() && Backlog::ready(step)) return;
  const auto scanned_there = [](const Value& output) {
    return output.ticket.pool != nullptr && (on_gpu(output) || output.arriving);
  };
  if (std::ranges::any_of(step.outputs, scanned_there)) return;
  const Value* value = std::ranges::find_if(step.outputs, on_gpu);
  if (value == step.outputs.end()) value = std::ranges::find_if(step.inputs, on_gpu);
  if (value == step.inputs.end() ||
      (step.excluded && step.outputs[0].floating() && !step.outputs[0].arriving))
    return;
  scanner.fence(value->device, step.done, stream_of(step));
}

}  // namespace halfwatch::detail
