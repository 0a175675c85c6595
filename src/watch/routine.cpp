// Most ops and kernels make one tensor in mid range, from inputs with no tracked NaN, Inf or
// underflow. The judge would have nothing to say about those, so they are recorded without a Step.
//
// A model's own work pushes this code out of the caches between any two ops, so what counts is how
// many lines and pages it touches. The functions on this path are marked hot, which puts them side
// by side, and its branches are marked so that it runs straight through.

#include <torch/csrc/autograd/graph_task.h>

#include "core/formula.h"
#include "core/recycle.h"
#include "scan/backend.h"
#include "scan/cpu.h"
#include "scan/tensor.h"
#include "verdict/detect.h"
#include "watch/session.h"

namespace halfwatch::detail {
namespace {

bool is_ordinary(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat;
}

[[gnu::always_inline]] inline bool in_host_memory(const at::Tensor& tensor) {
  const c10::StorageImpl* const storage = storage_of(tensor);
  return has_only(tensor, kPlainCpuKeys) && storage != nullptr && storage->data() != nullptr &&
         tensor.numel() > 0;
}

/// A tensor without dimensions may stand for a number, which only a Step reads.
bool fits_a_sketch(const at::Tensor& tensor, c10::Device device) {
  return is_plain(tensor) && tensor.device() == device && tensor.numel() > 0 &&
         tensor.dim() <= Sketch::kMostDimensions && (tensor.dim() > 0 || !device.is_cpu()) &&
         storage_of(tensor)->resizable();
}

/// For a tensor that covers its storage.
[[gnu::always_inline]] inline Stats scan_storage(const at::Tensor& tensor, Format format) {
  return scan_memory(storage_of(tensor)->data(), tensor.numel(), format);
}

[[gnu::noinline]] const at::Tensor* only_written(const Call& call) {
  const at::Tensor* written = nullptr;
  int count = 0;
  for_each_mutated(call.op, call.args,
                   [&](const at::Tensor& tensor) { written = &tensor, ++count; });
  return count == 1 && call.results.empty() && !call.op.is(kForeach) ? written : nullptr;
}

/// What the op returned, or what a compiled kernel wrote. Null unless that is one tensor.
[[gnu::always_inline]] inline const at::Tensor* only_output(const Call& call) {
  if (!call.op.is(kMutates)) [[likely]]
    return call.results.size() == 1 && call.results[0].isTensor() ? &call.results[0].toTensor()
                                                                  : nullptr;
  return only_written(call);
}

/// Whether the operand is none whose squares or mask could do harm inside a fused kernel or a norm.
bool safe_inside(const Storage& storage) {
  return !storage.mask && !(storage.stats && peak(*storage.stats) > kSquaresOverflow);
}

}  // namespace

/// What a routine op's floating-point operands add up to.
struct Session::RoutineOperands {
  /// For an output in mid range that has zeros or huge values.
  [[nodiscard, gnu::noinline]] bool account_for(const Call& call, const Stats& output) const {
    const Formula* const formula = call.op.formula;
    return (output.zeros == 0 || (!converted && only_moves_zeros(call.op, call.args, output))) &&
           !(may_bring_mask && output.min <= -kMaskMagnitude) &&
           !(formula != nullptr && formula->has_huge_literal && Lineage::may_be_mask(output));
  }

  Lineage lineage;
  bool floating = false;        // there is one
  bool converted = false;       // one has another dtype than the output
  bool may_bring_mask = false;  // one has not been scanned
};

/// Null if the tensor is part of a storage or holds Inf or NaN, which is for the judge to look at.
[[gnu::hot, gnu::noinline]] const Storage* Session::first_sight(const at::Tensor& outside) {
  if (!covers_storage(outside)) return nullptr;
  const Stats stats = scan_storage(outside, format_of(outside.scalar_type()).value());
  if (non_finite(stats) > 0) return nullptr;
  Storage& storage = *storages_.add(outside);
  storage.first_scan = {0, outside.numel()};
  storage.scanned_outside({outside.scalar_type(), true, 0, outside.numel()}, stats);
  return &storage;
}

/// Returns whether it is in the clear.
[[gnu::hot, gnu::flatten, gnu::noinline]] bool Session::add_routine_operand(
    const Op& op, const at::Tensor& input, size_t position, RoutineOperands& found) {
  if (is_wrapped_number(input)) [[unlikely]]
    return true;
  const Storage* storage = storages_.find(input);
  const at::ScalarType dtype = input.scalar_type();
  if (!is_ordinary(dtype)) [[unlikely]]
    return is_exact(input) && (storage == nullptr || !storage->suspect());
  if (!in_host_memory(input)) [[unlikely]]
    return false;
  if (needs_first_scan(op, position, input, storage)) [[unlikely]] {
    storage = storage == nullptr ? first_sight(input) : nullptr;
    if (storage == nullptr) return false;
  }
  if (storage != nullptr) [[likely]] {
    if (!Judge::in_the_clear(*storage) || storage->unwritten > 0) [[unlikely]]
      return false;
    if ((op.formula != nullptr || op.is(kNormalizes)) && !safe_inside(*storage)) [[unlikely]]
      return false;
  }
  found.floating = true;
  found.converted |= dtype != found.lineage.output();
  found.may_bring_mask |=
      (storage == nullptr || !storage->stats) && Lineage::passes_mask(op, position);
  found.lineage.add(dtype, input.dim(), position, storage);
  return true;
}

[[gnu::hot, gnu::flatten, gnu::noinline]] bool Session::routine(const Call& call,
                                                                std::optional<Stats>& stats) {
  const Op& op = call.op;
  const bool compiled = call.frame.compiled != nullptr;
  if (!may_be_routine_ || op.is(kAllocates | kCustom | kCollective) || !backlog_.empty() ||
      scanner.delays() || (packages_.any() && !compiled)) [[unlikely]] {
    return false;
  }
  const at::Tensor* const only = only_output(call);
  if (only == nullptr || !in_host_memory(*only) || !covers_storage(*only)) [[unlikely]]
    return false;
  const at::Tensor& output = *only;
  const at::ScalarType dtype = output.scalar_type();
  const bool exact = !is_ordinary(dtype);
  RoutineOperands operands{.lineage = {op, ledger.data.counts.ops + 1, dtype}};
  if (exact && (compiled || !is_exact(output))) [[unlikely]]
    return false;
  bool clear = true;
  for_each_input(op, call.args, [&](const at::Tensor& input, size_t position) {
    clear &= add_routine_operand(op, input, position, operands);
  });
  if (!clear) [[unlikely]]
    return false;
  Storage* const reused = storages_.find(output);
  if (reused != nullptr && (!op.is(kMutates) || reused->suspect())) [[unlikely]]
    return false;

  if (exact) [[unlikely]] {
    if (operands.floating && dtype != at::kBool) return false;  // it has a number and a name
  } else {
    const Format format = format_of(dtype).value();
    stats = scan_storage(output, format);
    if (!judge.mid_range(*stats, limits(format))) [[unlikely]]
      return false;
    if (stats->zeros > 0 || Lineage::may_be_mask(*stats)) [[unlikely]] {
      if (!operands.account_for(call, *stats)) return false;
    }
  }

  judge.begin(++serial_);
  const Extent whole{dtype, true, 0, output.numel()};
  Storage& storage = reused != nullptr ? *reused : *storages_.add(output);
  storage.made_at = serial_;
  storage.begin_write(op, serial_, /*whole=*/true);
  if (exact) [[unlikely]] {
    storage.end_write(op, 0, whole, stats, {});
    return true;
  }
  const int64_t index = ++ledger.data.counts.ops;
  const Provenance from = operands.lineage.result(stats, [&] { return scalars_of(op, call.args); });
  storage.end_write(op, index, whole, stats, from);
  ledger.record(index, op, namer.name(call, call.results), output.sizes(), dtype, *stats,
                from.mask);
  return true;
}

bool Session::sketch(const Call& call) {
  const Op& op = call.op;
  if (!may_be_routine_ || options.synchronous || !options.capture_dir.empty() || packages_.any() ||
      call.frame.compiled || op.is(kAllocates | kCustom | kCollective | kNormalizes | kSoftmax)) {
    return false;
  }
  const at::Tensor* const output = only_output(call);
  if (output == nullptr || !output->defined() || !scanner.is_late(*output) ||
      !is_ordinary(output->scalar_type())) {
    return false;
  }
  const c10::Device device = output->device();
  if (!fits_a_sketch(*output, device) ||
      (!device.is_cpu() && backend::why_not(device.type()) != nullptr))
    return false;

  auto sketch = make_recycled<Sketch>(op);
  for (size_t i = 0; i < call.args.size(); ++i) {
    const c10::IValue& arg = call.args[i];
    if (!arg.isTensor() || !arg.toTensor().defined() || is_wrapped_number(arg.toTensor())) {
      if (arg.isTuple() || (arg.isList() && !arg.isIntList())) return false;
      sketch->args.push_back(arg);
      continue;
    }
    const at::Tensor& input = arg.toTensor();
    const bool exact = is_exact(input);
    if (!op.parameters[i].read || !fits_a_sketch(input, device) ||
        !(exact || is_ordinary(input.scalar_type()))) {
      return false;
    }
    const std::shared_ptr<Storage>& storage = storages_[input];
    if (storage->probabilities || (!exact && needs_first_scan(op, i, input, storage.get())))
      return false;
    sketch->operands.emplace_back(input, storage, i);
    sketch->args.emplace_back(at::Tensor());
  }
  const Sketch::Operand& made = sketch->operands.emplace_back(*output, storages_[*output], 0);
  Storage& storage = *made.storage;
  if (!made.whole || storage.last_write >= 0 || storage.last_use >= 0) return false;

  storage.made_at = sketch->serial = ++serial_;
  storage.begin_write(op, serial_, /*whole=*/true);
  for (const Sketch::Operand& input : sketch->inputs()) input.storage->last_use = serial_;
  if (!device.is_cpu()) gpu_ = device;
  sketch->index = ++ledger.data.counts.ops;
  sketch->scope = namer.name(call, call.results);
  sketch->stack = take_call_stack(call.frame);
  sketch->backward = torch::autograd::get_current_graph_task_id() != -1;
  sketch->fp16_sums = fp16_sums_of(op, made.dtype, device);
  scanner.submit(*output, sketch->ticket);
  backlog_.push(std::move(sketch));
  catch_up();
  return true;
}

bool Session::conclude_if_routine() {
  Sketch* const sketch = backlog_.oldest_sketch();
  if (sketch == nullptr || !sketch->ticket.ready()) return false;
  sketch->ticket.redeem();
  const Op& op = *sketch->op;
  const Stats& stats = sketch->ticket.stats.value();
  const Sketch::Operand& output = sketch->output();
  if (!judge.mid_range(stats, limits(output.dtype)) || stats.zeros > 0 ||
      Lineage::may_be_mask(stats))
    return false;
  Lineage lineage(op, sketch->index, output.dtype);
  for (const Sketch::Operand& input : sketch->inputs()) {
    if (!Judge::in_the_clear(*input.storage) || input.storage->unwritten > 0) return false;
    if (is_ordinary(input.dtype))
      lineage.add(input.dtype, input.rank, input.position, input.storage.get());
  }
  judge.begin(sketch->serial);
  output.storage->end_write(op, sketch->index, output, stats,
                            lineage.result(stats, [] { return Scalars(); }));
  ledger.record(sketch->index, op, std::move(sketch->scope), output.sizes(), output.dtype, stats,
                /*mask=*/false);
  backlog_.drop_oldest();
  return true;
}

}  // namespace halfwatch::detail
