// From a call's tensors to a step's values, and their scans.

#include <ATen/autocast_mode.h>

#include "hook/quiet.h"
#include "scan/cuda.h"
#include "scan/tensor.h"
#include "verdict/capture.h"
#include "watch/session.h"

namespace halfwatch::detail {
namespace {

constexpr size_t kMostStrangers = 4096;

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
    if (storage == nullptr || storage->taint) return;
    storages_.erase(tensor);
    storages_[tensor]->last_write = serial_;
  });
}

/// Nothing may be launched or waited for while a stream records a graph.
void Session::touch(const at::Tensor& tensor) {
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
  if (op.is(kCollective)) return;
  for_each_input(op, step.args, [&](const at::Tensor& tensor, size_t position) {
    if (is_exact(tensor) || is_wrapped_number(tensor) || op.is(kAllocates)) return;
    at::Tensor values = readable(tensor).tensor;
    if (!values.defined() || values.numel() == 0) return;
    const std::shared_ptr<Storage>& storage = storages_[values];
    Value& input = step.inputs.emplace_back(std::move(values), storage, position);
    if (storage->last_use < 0 && storage->last_write < 0 && packages_.any() &&
        strangers_.size() < kMostStrangers && storage_of(input.tensor)->resizable())
      strangers_.push_back(storage->weak);
    storage->last_use = step.serial;
    if (!needs_first_scan(op, position, input.tensor, storage.get())) return;
    touch(input.tensor);
    storage->first_scan = {input.offset, input.numel};
    scanner.submit(input.tensor, input.ticket);
  });
  if (!options.capture_dir.empty()) {
    step.autocast = autocast_dtype();
    const auto on_cpu = [](const Value& input) { return input.tensor.is_cpu(); };
    if (op.is(kMutates) && std::ranges::all_of(step.inputs, on_cpu)) {
      step.before_write =
          copy_operands(step.args, std::min(options.capture_bytes, options.replay_bytes));
    }
  }
  if (op.is(kMutates)) save_operands(step);
  if (analysis != nullptr) analysis->before(step);
  for_each_mutated(op, step.args, [&](const at::Tensor& tensor) {
    if (Storage* storage = storages_.find(tensor)) storage->last_write = step.serial;
  });
}

/// An in-place op that reads an open suspect has to be replayed like any other.
void Session::save_operands(Step& step) {
  const auto open = [](const Value& input) {
    const Taint* taint = input.storage->taint.get();
    return taint != nullptr && taint->origin && !taint->origin->convicted && taint->shadow;
  };
  if (std::ranges::none_of(step.inputs, open)) return;
  int64_t budget = options.replay_bytes;
  for (const Value& input : step.inputs) budget -= input.numel * int64_t{sizeof(double)};
  if (budget < 0) return;
  const Quiet quiet;
  for (Value& input : step.inputs) {
    if (!step.op->parameters[input.position].written) continue;
    touch(input.tensor);
    input.saved = input.tensor.clone();
  }
}

void Session::add_output(Step& step, const at::Tensor& tensor, size_t ordinal) {
  auto [values, why_not] = readable(tensor);
  if (why_not != nullptr) {
    // Loaders build a model on the meta device first. Filling such tensors computes nothing.
    bool computes = !tensor.is_meta();
    for_each_input(*step.op, step.args, [&](const at::Tensor&, size_t) { computes = true; });
    if (computes && !step.op->is(kAllocates)) ledger.unobserved(step.op->name, why_not);
    return;
  }
  if (values.numel() == 0) return;
  const std::shared_ptr<Storage>& storage = storages_[values];
  Value& output = step.outputs.emplace_back(std::move(values), storage, ordinal);
  output.output = true;
  storage->last_write = std::max(storage->last_write, step.serial);
  storage->filled = !step.op->is(kCollective) && (storage->filled || output.whole);
  storage->first_scan = {-1, -1};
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
    if (is_exact(tensor)) {
      (tensor.scalar_type() == at::kBool ? step.makes_booleans : step.makes_integers) = true;
    } else if (op.is(kCustom) || !is_view(op, step.args, tensor)) {
      add_output(step, tensor, ordinal);
    }
  });
  if (!op.is(kAllocates) &&
      (!step.outputs.empty() || (step.makes_integers && !step.inputs.empty()))) {
    step.index = ++ledger.data.counts.ops;
  }
}

void Session::scan_outputs(Step& step) {
  step.excluded = ledger.filters() && ledger.excludes(*step.op, step.scope);
  // A suspect value is followed even through an op that is left out.
  const auto tainted = [](const Value& input) { return input.storage->taint != nullptr; };
  if (step.excluded && backlog_.empty() && std::ranges::none_of(step.inputs, tainted)) return;
  for (Value& output : step.outputs) {
    touch(output.tensor);
    scanner.submit(output.tensor, output.ticket);
  }
}

}  // namespace halfwatch::detail
