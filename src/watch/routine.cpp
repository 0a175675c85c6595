// Most ops and kernels make one CPU tensor in mid range, from inputs with no tracked NaN, Inf or
// underflow. The judge would have nothing to say about those, so they are recorded without a Step.

#include "core/formula.h"
#include "scan/cpu.h"
#include "scan/tensor.h"
#include "watch/session.h"

namespace halfwatch::detail {
namespace {

[[gnu::always_inline]] inline bool is_ordinary(const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  return (dtype == at::kHalf || dtype == at::kBFloat16 || dtype == at::kFloat) &&
         is_plain(tensor) && tensor.is_cpu() && tensor.numel() > 0 &&
         storage_of(tensor)->data() != nullptr;
}

/// These two are for a tensor that covers its storage.
Extent all_of(const at::Tensor& tensor) { return {tensor.scalar_type(), true, 0, tensor.numel()}; }

Stats scan_storage(const at::Tensor& tensor) {
  View view;  // NOLINT(*-member-init): the unused dimensions are left alone
  view.data = storage_of(tensor)->data();
  view.format = format_of(tensor.scalar_type()).value();
  set_contiguous(view, tensor.numel());
  return to_stats(scan_cpu(view), view.format, view.count, 1);
}

/// What the op returned, or what a compiled kernel wrote. Null unless that is one tensor.
const at::Tensor* only_output(const Call& call) {
  if (!call.op.is(kMutates))
    return call.results.size() == 1 && call.results[0].isTensor() ? &call.results[0].toTensor()
                                                                  : nullptr;
  const at::Tensor* written = nullptr;
  int count = 0;
  for_each_mutated(call.op, call.args,
                   [&](const at::Tensor& tensor) { written = &tensor, ++count; });
  return count == 1 && call.results.empty() && !call.op.is(kForeach) ? written : nullptr;
}

/// Whether the operand is none that a fused kernel needs its estimate for.
bool plain_for_formula(const Storage* storage) {
  return storage == nullptr ||
         (!storage->mask && !(storage->stats && peak(*storage->stats) > kSquaresOverflow));
}

}  // namespace

/// Null if the tensor holds Inf or NaN, which is for the judge to find.
const Storage* Session::first_sight(const at::Tensor& outside) {
  const Stats stats = scan_storage(outside);
  if (non_finite(stats) > 0) return nullptr;
  Storage& storage = *storages_[outside];
  storage.first_scan = {0, outside.numel()};
  storage.scanned_outside(all_of(outside), stats);
  return &storage;
}

bool Session::routine(const Call& call, std::optional<Stats>& stats) {
  const Op& op = call.op;
  const bool compiled = call.frame.compiled != nullptr;
  if (!may_be_routine_ || op.is(kAllocates | kCustom | kCollective | kNormalizes) ||
      !backlog_.empty() || (packages_.any() && !compiled)) {
    return false;
  }
  const at::Tensor* const only = only_output(call);
  if (only == nullptr || !only->defined() || !is_ordinary(*only) || !covers_storage(*only))
    return false;
  const at::Tensor& output = *only;
  const at::ScalarType dtype = output.scalar_type();

  bool clear = true;
  bool may_bring_mask = false;  // an operand that has not been scanned
  Lineage lineage(op, ledger.data.counts.ops + 1, dtype);
  for_each_input(op, call.args, [&](const at::Tensor& input, size_t position) {
    if (!clear || is_wrapped_number(input)) return;
    const Storage* storage = storages_.find(input);
    if (is_exact(input)) {
      clear = storage == nullptr || !storage->suspect();
      return;
    }
    clear = is_ordinary(input);
    if (!clear) return;
    if (storage == nullptr && needs_first_scan(op, position, input, storage) &&
        covers_storage(input))
      storage = first_sight(input);
    clear = !needs_first_scan(op, position, input, storage) &&
            (storage == nullptr || (Judge::in_the_clear(*storage) && storage->unwritten <= 0));
    clear &= op.formula == nullptr || plain_for_formula(storage);
    may_bring_mask |= (storage == nullptr || !storage->stats) && Lineage::passes_mask(op, position);
    lineage.add(input.scalar_type(), input.dim(), position, storage);
  });
  const Storage* reused = storages_.find(output);
  if (!clear || (reused != nullptr && (!op.is(kMutates) || reused->suspect()))) return false;

  stats = scan_storage(output);
  if (!judge.mid_range(*stats, limits(dtype)) || (may_bring_mask && stats->min <= -kMaskMagnitude))
    return false;

  if (op.formula != nullptr && op.formula->has_huge_literal && Lineage::may_be_mask(*stats))
    return false;

  const int64_t index = ++ledger.data.counts.ops;
  judge.begin(++serial_);
  const Provenance from = lineage.result(stats, [&] { return scalars_of(op, call.args); });
  Storage& storage = *storages_[output];
  storage.begin_write(op, serial_, /*whole=*/true);
  storage.end_write(op, index, all_of(output), stats, from);
  ledger.record(index, op, namer.name(call, call.results), output, *stats, from.mask);
  return true;
}

}  // namespace halfwatch::detail
