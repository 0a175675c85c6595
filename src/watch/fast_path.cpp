// A model's own work pushes this code out of the caches between any two ops, so what counts is how
// many lines and pages it touches.

#include "watch/fast_path.h"

#include "core/formula.h"
#include "core/recycle.h"
#include "scan/cpu.h"
#include "scan/tensor.h"
#include "torch_private/autograd.h"
#include "watch/intake.h"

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

bool has_small_values(const Stats& stats, const Limits& format) {
  return stats.zeros > 0 || stats.min_abs < coarse_limit(format) ||
         peak(stats) < kMostlySubnormal * format.min_normal;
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
  if (!call.op.is(kMutates))
    return call.results.size() == 1 && call.results[0].isTensor() ? &call.results[0].toTensor()
                                                                  : nullptr;
  return only_written(call);
}

/// What an op's operands add up to.
struct PlainOperands {
  at::ScalarType output;
  Lineage lineage{};
  bool floating = false;   // one is
  bool converted = false;  // one has another dtype than the output
  bool mask = false;       // one is a mask that the op can pass on
  bool unscanned = false;  // or may be
};

/// Null if the tensor is part of a storage or holds Inf or NaN, which is for the rules to look at.
[[gnu::noinline]] const Storage* first_sight(Storages& storages, const at::Tensor& outside) {
  if (!covers_storage(outside)) return nullptr;
  const Stats stats = scan_storage(outside, format_of(outside.scalar_type()).value());
  if (non_finite(stats) > 0) return nullptr;
  Storage& storage = *storages.add(outside);
  storage.first_scan = {0, outside.numel()};
  storage.scanned_outside({outside.scalar_type(), true, 0, outside.numel()}, stats);
  return &storage;
}

/// Returns whether it gives the rules no reason to look.
[[gnu::flatten, gnu::noinline]] bool add_plain_operand(Pipeline& watch, const Op& op,
                                                       const at::Tensor& input, size_t position,
                                                       PlainOperands& found) {
  if (is_wrapped_number(input)) return true;
  const Storage* storage = watch.storages.find(input);
  const at::ScalarType dtype = input.scalar_type();
  if (is_ordinary(dtype)) {
    if (!in_host_memory(input)) return false;
    if (needs_first_scan(op, position, input, storage)) {
      storage = storage == nullptr ? first_sight(watch.storages, input) : nullptr;
      if (storage == nullptr) return false;
    }
    const bool scanned = storage != nullptr && storage->stats;
    if (storage != nullptr && !Analyzer::untainted(*storage)) return false;
    if (op.is(kHidesExtremes) && scanned && is_extreme(peak(*storage->stats))) return false;
    const bool passes = op.passes_mask(position);
    found.floating = true;
    found.converted |= dtype != found.output;
    found.mask |= passes && scanned && storage->lineage.mask;
    found.unscanned |= passes && !scanned;
  } else if (!is_exact(input) || (storage != nullptr && storage->tainted())) {
    return false;
  }
  found.lineage.add(op, watch.builder.data.counts.ops + 1, found.output, dtype, input.dim(),
                    position, storage != nullptr ? &storage->lineage : nullptr);
  return true;
}

/// For an output in mid range that has small or large values: whether those need no look.
[[gnu::noinline]] bool accounts_for(const PlainOperands& operands, const Call& call,
                                    const Stats& stats, bool small) {
  const Op& op = call.op;
  if (small && (operands.converted || !op.keeps_small_values(call.args))) return false;
  if (operands.floating && op.may_cut_off() && limit_near(stats.min, stats.max) != nullptr)
    return false;
  return !may_be_mask(stats) ||
         !(operands.mask || (operands.unscanned && stats.min <= -kMaskMagnitude) ||
           has_huge_literal(op, scalars_of(op, call.args)));
}

}  // namespace

[[gnu::flatten, gnu::noinline]] bool take_fast_path(Pipeline& watch, const Call& call,
                                                    std::optional<Stats>& stats) {
  const Op& op = call.op;
  const bool compiled = call.frame.compiled != nullptr;
  if (!watch.shortcuts || watch.builder.filters() || op.is(kAllocates | kCustom | kCollective) ||
      !watch.backlog.empty() || watch.scanner.delays() || (watch.packages.any() && !compiled)) {
    return false;
  }
  const at::Tensor* const only = only_output(call);
  if (only == nullptr || !in_host_memory(*only) || !covers_storage(*only)) return false;
  const at::Tensor& output = *only;
  const at::ScalarType dtype = output.scalar_type();
  const bool exact = !is_ordinary(dtype);
  if (exact && (compiled || !is_exact(output))) return false;
  PlainOperands operands{dtype};
  bool plain = true;
  for_each_input(op, call.args, [&](const at::Tensor& input, size_t position) {
    plain &= add_plain_operand(watch, op, input, position, operands);
  });
  Storage* const reused = watch.storages.find(output);
  if (!plain || (reused != nullptr && reused->tainted())) return false;

  if (exact) {
    if (operands.floating && dtype != at::kBool) return false;  // it has a number and a name
  } else {
    const Limits& format = limits(format_of(dtype).value());
    stats = scan_storage(output, format_of(dtype).value());
    if (!watch.analyzer.mid_range(*stats, format) || (dtype == at::kHalf && op.hides_in_fp16()))
      return false;
    const bool small = has_small_values(*stats, format);
    if (small || peak(*stats) >= kAtLimit * limits(Format::e4m3fnuz).max) {
      if (!accounts_for(operands, call, *stats, small)) return false;
    }
  }

  watch.analyzer.begin(++watch.serial);
  const Extent whole{dtype, true, 0, output.numel()};
  Storage& storage = reused != nullptr ? *reused : *watch.storages.add(output);
  storage.made_at = watch.serial;
  storage.begin_write(watch.serial, /*whole=*/true);
  Lineage& lineage = operands.lineage;
  lineage.gradient = lineage.gradient ? in_backward() : op.seeds_gradient(whole.numel);
  const int64_t index = exact ? 0 : ++watch.builder.data.counts.ops;
  storage.end_write(op, index, whole, stats, lineage);
  if (exact) return true;
  Record& record = watch.builder.record(index, op, watch.namer.name(call, call.results),
                                        output.sizes(), dtype, *stats);
  record.training_step = watch.training_step;
  record.gradient = lineage.gradient;
  return true;
}

bool push_sketch(Pipeline& watch, const Call& call) {
  const Op& op = call.op;
  if (!watch.shortcuts || watch.builder.filters() || watch.options.synchronous ||
      !watch.options.capture_dir.empty() || watch.packages.any() || call.frame.compiled ||
      !op.plain_if_late()) {
    return false;
  }
  const at::Tensor* const output = only_output(call);
  if (output == nullptr || !output->defined() || !watch.scanner.is_late(*output) ||
      !is_ordinary(output->scalar_type()))
    return false;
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
        !(exact || is_ordinary(input.scalar_type())))
      return false;
    const std::shared_ptr<Storage>& storage = watch.storages[input];
    if (storage->probabilities || (!exact && needs_first_scan(op, i, input, storage.get())))
      return false;
    sketch->operands.emplace_back(input, storage, i);
    sketch->args.emplace_back(at::Tensor());
  }
  const Sketch::Operand& made = sketch->operands.emplace_back(*output, watch.storages[*output], 0);
  Storage& storage = *made.storage;
  if (!made.whole || storage.last_write >= 0 || storage.last_use >= 0) return false;

  storage.made_at = sketch->serial = ++watch.serial;
  storage.begin_write(watch.serial, /*whole=*/true);
  for (const Sketch::Operand& input : sketch->inputs()) input.storage->last_use = watch.serial;
  if (!device.is_cpu()) watch.gpu = device;
  sketch->index = ++watch.builder.data.counts.ops;
  sketch->training_step = watch.training_step;
  sketch->scope = watch.namer.name(call, call.results);
  sketch->stack = take_call_stack(call.frame);
  sketch->backward = in_backward();
  sketch->differentiated = output->requires_grad();
  sketch->fp16_sums = fp16_sums_of(op, made.dtype, device);
  watch.scanner.submit(*output, sketch->ticket);
  watch.backlog.push(std::move(sketch));
  watch.catch_up();
  return true;
}

bool conclude_sketch(Pipeline& watch) {
  Sketch* const sketch = watch.backlog.oldest_sketch();
  if (sketch == nullptr || !sketch->ticket.ready()) return false;
  sketch->ticket.redeem();
  const Op& op = *sketch->op;
  const Stats& stats = sketch->ticket.stats.value();
  const Sketch::Operand& output = sketch->output();
  const Limits& format = limits(output.dtype);
  if (!watch.analyzer.mid_range(stats, format) || has_small_values(stats, format) ||
      may_be_mask(stats) || (op.may_cut_off() && limit_near(stats.min, stats.max) != nullptr))
    return false;
  Lineage lineage;
  for (const Sketch::Operand& input : sketch->inputs()) {
    if (!Analyzer::untainted(*input.storage)) return false;
    lineage.add(op, sketch->index, output.dtype, input.dtype, input.rank, input.position,
                &input.storage->lineage);
  }
  lineage.gradient &= sketch->backward;
  watch.analyzer.begin(sketch->serial);
  output.storage->end_write(op, sketch->index, output, stats, lineage);
  Record& record = watch.builder.record(sketch->index, op, std::move(sketch->scope), output.sizes(),
                                        output.dtype, stats);
  record.training_step = sketch->training_step;
  record.gradient = lineage.gradient;
  watch.backlog.drop_oldest();
  return true;
}

}  // namespace halfwatch::detail
