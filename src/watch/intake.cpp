// From a call's tensors to a step's values, and their scans.

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/graph_task.h>

#include "core/quiet.h"
#include "scan/cuda.h"
#include "scan/tensor.h"
#include "watch/session.h"

namespace halfwatch::detail {
namespace {

constexpr size_t kMostUntracked = 4096;

/// Integers and booleans are followed too, but only in plain memory.
Readable followed(const at::Tensor& tensor) {
  if (!is_exact(tensor)) return readable(tensor);
  return {is_plain(tensor) ? tensor : at::Tensor()};
}

std::optional<void*> stream_of(const Step& step) {
  return step.compiled ? step.frame->compiled->stream : std::nullopt;
}

void name_weight(Storage& storage, const at::Tensor& tensor, const Compiled& kernel) {
  for (const auto& [memory, name] : kernel.weights) {
    if (memory == storage_of(tensor)) storage.weight = name;
  }
}

}  // namespace

std::optional<at::ScalarType> Session::autocast_dtype() {
  for (const at::DeviceType device : {at::kCUDA, at::kCPU}) {
    if (at::autocast::is_autocast_enabled(device)) return at::autocast::get_autocast_dtype(device);
  }
  return std::nullopt;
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
void Session::throw_if_capturing(const at::Tensor& tensor) {
  if (!tensor.is_cuda()) return;
  gpu_ = tensor.device();
  if (cuda::capturing(*gpu_)) throw Error(cuda::kCaptured);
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
    const bool first_use = std::exchange(storage->last_use, step.serial) < 0;
    if (!input.floating()) return;
    if (first_use && storage->last_write < 0 && packages_.any() &&
        untracked_inputs_.size() < kMostUntracked && storage_of(input.tensor)->resizable())
      untracked_inputs_.push_back(storage->weak);
    if (!needs_first_scan(op, position, input.tensor, storage.get())) return;
    throw_if_capturing(input.tensor);
    storage->first_scan = {input.offset, input.numel};
    scanner.submit(input.tensor, input.ticket, stream_of(step));
  });
  if (!options.capture_dir.empty()) step.autocast = autocast_dtype();
  if (op.is(kMutates)) before_write(step);
}

/// An in-place op keeps a copy of what it overwrites if it may have to be replayed, and so do the
/// earlier steps that read it.
void Session::before_write(Step& step) {
  c10::SmallVector<Storage*, 2> targets;
  int64_t bytes = 0;
  for_each_mutated(*step.op, step.args, [&](const at::Tensor& tensor) {
    throw_if_capturing(tensor);
    if (Storage* storage = storages_.find(tensor)) targets.push_back(storage);
    if (is_plain(tensor)) bytes += static_cast<int64_t>(tensor.nbytes());
  });
  std::ranges::sort(targets);
  catch_up(/*wait=*/false, /*room=*/bytes);
  const auto damaged = [](const Value& input) {
    return input.storage->damage && !input.storage->damage->lead->closed();
  };
  // While earlier steps wait, the records are not up to date.
  const bool needed =
      !options.capture_dir.empty() ||
      (replayable(step) && (!shortcuts || !backlog_.empty() || !Backlog::ready(step) ||
                            std::ranges::any_of(step.inputs, damaged) || can_leave_range(step)));
  const Quiet quiet;
  int64_t room = needed ? options.replay_bytes : 0;
  for (Value& input : step.inputs) {
    if (!std::ranges::binary_search(targets, input.storage.get())) continue;
    room -= static_cast<int64_t>(input.tensor.nbytes());
    if (room < 0) break;
    input.saved = input.tensor.clone();
    detail::save_for_keepers(*input.storage, options.replay_bytes, &input);
  }
  if (analysis != nullptr) analysis->before(step);
  for (Storage* storage : targets) {
    detail::save_for_keepers(*storage, options.replay_bytes);
    storage->last_write = step.serial;
  }
}

void Session::save_for_keepers(const at::Tensor& tensor) {
  Storage* storage = storages_.find(tensor);
  if (storage == nullptr || storage->keepers.empty()) return;
  throw_if_capturing(tensor);
  detail::save_for_keepers(*storage, options.replay_bytes);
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
  storage->begin_write(*step.op, step.serial, output.whole);
}

void Session::read_outputs(Step& step, const Call& call) {
  const Op& op = *step.op;
  if (op.is(kCollective)) {
    for (const at::Tensor& tensor : Collectives::targets(call)) {
      if (!is_exact(tensor)) add_output(step, tensor, step.outputs.size());
    }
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
  for (Value& output : step.float_outputs()) {
    throw_if_capturing(output.tensor);
    scanner.submit(output.tensor, output.ticket, stream_of(step));
  }
}

}  // namespace halfwatch::detail
