#include "trace/keep.h"

#include "core/recycle.h"
#include "scan/tensor.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

int64_t bytes_of(const Value& value) {
  return value.numel * static_cast<int64_t>(c10::elementSize(value.dtype));
}

int64_t end_of(const Value& value) {
  return bytes_to_end(value.shape, value.strides, value.dtype, value.offset);
}

bool reaches(const Write& write, const Value& value) {
  return write.begin < end_of(value) &&
         value.offset * static_cast<int64_t>(c10::elementSize(value.dtype)) < write.end;
}

bool overwritten(const Step& step, const Value& value) {
  const int64_t last_write = value.storage->last_write;
  return value.lost || (last_write >= step.serial + (value.output ? 1 : 0) &&
                        last_write > value.missed_by_writes_to);
}

/// Weights, inputs and caches would be alive without us. So would what a forward pass has kept for
/// many ops, such as weights that were loaded under the watch; a backward pass frees those.
bool short_lived(const Step& step, const Storage& storage) {
  constexpr int64_t kManyOps = 64;
  return storage.made_at >= 0 && (step.backward || step.serial - storage.made_at <= kManyOps);
}

/// Such memory is held only while all that is held takes no more than one part in so many.
constexpr int64_t kSpare = 4;

void charge(Step& step, const c10::Storage& held) {
  step.kept->charges.emplace_back(*step.kept->budget, held.unsafeGetStorageImpl(),
                                  static_cast<int64_t>(held.nbytes()));
}

template <class Fn>
void for_each_value(Step& step, const Fn& fn) {
  for (Value& input : step.inputs) fn(input);
  for (Value& output : step.outputs) fn(output);
}

/// Whether the step's output has each element of its operand's storage, exactly and in its place.
bool widens_all(const Step& step) {
  if (!step.op->is(kCasts) || step.inputs.size() != 1 || step.outputs.size() != 1) return false;
  const Value& from = step.inputs[0];
  const Value& to = step.outputs[0];
  return (from.dtype == at::kHalf || from.dtype == at::kBFloat16) && to.dtype == at::kFloat &&
         from.whole && to.whole && from.device == to.device && from.shape == to.shape &&
         from.strides == to.strides && !from.saved.defined();
}

/// For memory that is gone: its elements in the output of the cast that last read it.
at::Tensor widened(const Value& value) {
  const StepPtr cast = value.storage->widened_by.lock();
  if (!cast || overwritten(*cast, cast->inputs[0]) || value.dtype != cast->inputs[0].dtype)
    return {};
  const at::Tensor all = intact(*cast, cast->outputs[0]);
  return all.defined() ? over(all.storage(), at::kFloat, value.shape, value.strides, value.offset)
                       : all;
}

void enlist(const StepPtr& step, Storage& storage) {
  auto& keepers = storage.keepers;
  if (keepers.size() == keepers.capacity() && !keepers.empty()) {
    keepers.erase(std::ranges::remove_if(keepers, &std::weak_ptr<Step>::expired).begin(),
                  keepers.end());
    if (2 * keepers.size() > keepers.capacity()) keepers.reserve(2 * keepers.capacity());
  }
  keepers.emplace_back(step);
}

void keep_arguments(const Step& step, Step::Kept& kept) {
  const Value* next = step.inputs.begin();
  for (size_t i = 0; i < step.args.size(); ++i) {
    const c10::IValue& arg = step.args[i];
    while (next != step.inputs.end() && next->position < i) ++next;
    if (arg.isTensor() && next != step.inputs.end() && next->position == i) {
      kept.args.emplace_back(at::Tensor());
    } else if (arg.isTensor() || arg.isList()) {
      kept.args.push_back(
          with_tensors(arg, [](const at::Tensor& tensor, size_t) { return shape_only(tensor); }));
    } else {
      kept.args.push_back(arg);
    }
  }
}

}  // namespace

bool is_lent(const at::Tensor& tensor) {
  const c10::DataPtr& memory = storage_of(tensor)->data_ptr();
  return memory.get_context() == nullptr;
}

void keep(const StepPtr& kept_step, Budget& budget, Until until) {
  Step& step = *kept_step;
  auto kept = make_recycled<Step::Kept>();
  kept->scalars = step.scalars();
  kept->budget = &budget;
  keep_arguments(step, *kept);
  step.call_stack();
  step.args = kept->args;
  step.kept = std::move(kept);
  step.results = {};
  step.frame = nullptr;
  // Under autocast, the narrow gradients of all the weights would otherwise stay alive.
  const bool stands_in = until == Until::replayed && step.backward && widens_all(step);
  if (stands_in) step.inputs[0].storage->widened_by = kept_step;
  for_each_value(step, [&](Value& value) {
    const at::Tensor tensor = std::move(value.tensor);
    c10::Storage memory = std::move(value.held);
    if (value.saved.defined()) return charge(step, value.saved.storage());
    if (tensor.defined()) {
      value.address = address_of(*storage_of(tensor));
      if (!is_lent(tensor)) memory = tensor.storage();
      if (!tensor.is_inference()) {
        value.counter = tensor.unsafeGetTensorImpl()->version_counter();
        value.version = value.counter.current_version();
      }
    }
    enlist(kept_step, *value.storage);
    if (!memory || overwritten(step, value) || (value.output && until == Until::replayed) ||
        value.storage->weight != nullptr || stands_in) {
      return;
    }
    const bool lasts = !short_lived(step, *value.storage);
    const int64_t with_it = budget.used() + static_cast<int64_t>(memory.nbytes());
    if (until == Until::replayed && lasts && !step.backward && kSpare * with_it > budget.limit())
      return;
    if (until == Until::replayed || !lasts || step.op->is(kCasts)) charge(step, memory);
    value.held = std::move(memory);
  });
}

int64_t bytes_held(const Step& step) {
  int64_t bytes = 0;
  for (const Value& input : step.inputs) {
    const c10::Storage& memory = input.saved.defined() ? input.saved.storage() : input.held;
    bytes += memory ? static_cast<int64_t>(memory.nbytes()) : 0;
  }
  return bytes;
}

bool has_operands(const Step& step) {
  return std::ranges::all_of(step.inputs,
                             [&](const Value& input) { return intact(step, input).defined(); });
}

void let_go(Step& step) {
  for_each_value(step, [](Value& value) {
    value.lost |= std::exchange(value.saved, {}).defined();
    value.held = {};
  });
  step.kept->charges.clear();
  step.kept->budget = nullptr;
}

Write Write::to(const at::Tensor& view, int64_t serial) {
  if (!is_plain(view)) return {};
  const int64_t end =
      bytes_to_end(view.sizes(), view.strides(), view.scalar_type(), view.storage_offset());
  return {serial, view.storage_offset() * view.element_size(), end,
          view.numel() * view.element_size()};
}

StepPtr keeper_to_wait_for(const Storage& storage, const Write& write) {
  constexpr int64_t kFarMore = 4;
  for (const auto& keeper : storage.keepers | std::views::reverse) {
    const StepPtr step = keeper.lock();
    if (!step || !step->waiting) continue;
    bool wait = false;
    for_each_value(*step, [&](const Value& value) {
      if (value.storage.get() != &storage || value.saved.defined() || value.lost) return;
      const bool large = bytes_of(value) > kLargeCopy;
      wait |= (!large || reaches(write, value)) &&
              (value.arriving || (large && bytes_of(value) / kFarMore >= write.bytes));
    });
    if (wait) return step;
  }
  return nullptr;
}

void save_for_keepers(Storage& storage, const Write& write, int64_t most_bytes, const Value* last) {
  for (const auto& keeper : std::exchange(storage.keepers, {})) {
    const StepPtr step = keeper.lock();
    if (!step) continue;
    bool missed = false;
    for_each_value(*step, [&](Value& value) {
      if (value.storage.get() != &storage || value.saved.defined()) return;
      const at::Tensor tensor = intact(*step, value);
      // One tensor may hold the caches of all layers. Its views share a version.
      if (tensor.defined() && bytes_of(value) > kLargeCopy && !reaches(write, value)) {
        missed = true;
        value.missed_by_writes_to = write.serial;
        value.counter = c10::VariableVersion(c10::VariableVersion::DISABLED);
        return;
      }
      value.held = {};
      value.lost = true;
      const Budget* const budget = step->kept->budget;
      if (!tensor.defined() || budget == nullptr || bytes_of(value) > most_bytes) return;
      const bool same = last != nullptr && last->saved.defined() && last->dtype == value.dtype &&
                        last->offset == value.offset && last->shape == value.shape &&
                        last->strides == value.strides;
      if (!same && !step->waiting && bytes_of(value) > budget->room()) return;
      const NoHookGuard no_hook;
      value.saved = same ? last->saved : tensor.clone();
      last = &value;
      charge(*step, value.saved.storage());
    });
    if (missed && (storage.keepers.empty() || storage.keepers.back().lock() != step))
      storage.keepers.emplace_back(step);
  }
}

at::Tensor intact(const Step& step, const Value& value) {
  if (value.saved.defined()) return value.saved;
  if (overwritten(step, value)) return {};
  if (value.counter.enabled() && value.counter.current_version() != value.version) return {};
  if (value.tensor.defined() || !step.kept) return value.tensor;
  c10::Storage memory(value.storage->weak.lock());
  if (!memory) return widened(value);
  // FSDP shrinks a weight to nothing after its layer, and gives it new memory before the next use.
  if (address_of(*memory.unsafeGetStorageImpl()) != value.address ||
      std::cmp_greater(end_of(value), memory.nbytes())) {
    return {};
  }
  return over(std::move(memory), value.dtype, value.shape, value.strides, value.offset);
}

at::Tensor contents(const Storage& storage) {
  const c10::Storage memory(storage.weak.lock());
  const at::ScalarType dtype = storage.scanned.dtype;
  if (!memory || !format_of(dtype)) return {};
  return over(memory, dtype, {static_cast<int64_t>(memory.nbytes() / c10::elementSize(dtype))}, {1},
              0);
}

}  // namespace halfwatch::detail
