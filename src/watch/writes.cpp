#include "watch/writes.h"

#include "scan/backend.h"
#include "scan/tensor.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

/// Calls `copy` where its copies come in order: on the stream of the op that is running.
void copy_in_order(Pipeline& watch, const at::Tensor& like, std::optional<void*> stream,
                   c10::function_ref<void()> copy) {
  if (like.device().type() != backend::kType) return copy();
  if (stream) {
    backend::on_stream(like.device(), *stream, copy);
  } else {
    copy();
  }
  watch.scanner.order_reads_after(like.device(), stream);
}

}  // namespace

void before_write(Pipeline& watch, Step& step) {
  struct Target {
    Storage* storage;
    at::Tensor tensor;
    Write write;
  };
  c10::SmallVector<Target, 2> targets;
  int64_t bytes = 0;
  for_each_mutated(*step.op, step.args, [&](const at::Tensor& tensor) {
    throw_if_capturing(tensor, stream_of(step));
    // An `out` may be resized, and then lies elsewhere.
    const bool in_place =
        step.op->parameters[0].written && !step.allocates && !step.op->is(kCustom);
    Write write = in_place ? Write::to(tensor, step.serial) : Write();
    if (step.scattered) write.bytes = step.inputs.back().numel * tensor.element_size();
    if (is_plain(tensor)) bytes += std::min(write.bytes, tensor.numel() * tensor.element_size());
    Storage* storage = watch.storages.find(tensor);
    if (storage == nullptr) return;
    watch.backlog.make_steps(*storage);
    if (step.scattered || (is_plain(tensor) && !covers_storage(tensor))) storage->made_at = -1;
    targets.push_back({storage, tensor, write});
  });
  std::ranges::sort(targets, {}, &Target::storage);
  for (const Target& target : targets) analyze_keepers(watch, *target.storage, target.write);
  watch.catch_up(/*room=*/bytes);
  // A sum of small errors is settled by its bound, which is not worth a large copy.
  double errors = 0;
  for (const Value& input : step.inputs) {
    if (const auto& taint = input.storage->shadow_taint) errors += taint->bound.error;
  }
  const bool by_bound = errors > 0 && errors <= error_floor(limits(Format::fp16)) &&
                        step.op->is(kAdds) && 4 * bytes > watch.options.replay_bytes;
  const bool shadowed = errors > 0 && !by_bound;
  // While earlier steps wait, the records are not up to date.
  const bool needed = !watch.options.capture_dir.empty() ||
                      (step.replayable() && !step.scattered &&
                       (!watch.shortcuts || !watch.backlog.empty() || !Backlog::ready(step) ||
                        shadowed || can_leave_range(step)));
  if (needed && bytes > kLargeCopy && bytes <= watch.options.replay_bytes)
    watch.scanner.reading([&] { watch.analyzer.make_room(watch.backlog.bytes() + bytes); });
  const NoHookGuard no_hook;
  int64_t room = needed ? watch.options.replay_bytes : 0;
  for (Value& input : step.inputs) {
    const auto same = std::ranges::equal_range(targets, input.storage.get(), {}, &Target::storage);
    if (same.empty()) continue;
    room -= static_cast<int64_t>(input.tensor.nbytes());
    if (room < 0) break;
    copy_in_order(watch, input.tensor, stream_of(step), [&] {
      input.saved = input.tensor.clone();
      save_for_keepers(*input.storage, same[0].write, watch.options.replay_bytes, &input);
    });
  }
  if (watch.analysis != nullptr) watch.analysis->before(step);
  // Gradients that a scaler checks are results, and like such a sum's, their replays are of no more
  // use.
  const bool ends_trails =
      (step.op->is(kChecksGradients) || (by_bound && !needed)) && watch.backlog.empty();
  for (const Target& target : targets) {
    if (target.storage->keepers.empty()) continue;
    copy_in_order(watch, target.tensor, stream_of(step), [&] {
      save_for_keepers(*target.storage, target.write, ends_trails ? 0 : watch.options.replay_bytes);
    });
  }
  for (const Target& target : targets) target.storage->last_write = step.serial;
}

void before_change(Pipeline& watch, const at::Tensor& tensor, std::optional<void*> stream) {
  Storage* storage = watch.storages.find(tensor);
  if (storage != nullptr) watch.backlog.make_steps(*storage);
  if (storage == nullptr || storage->keepers.empty()) return;
  throw_if_capturing(tensor, stream);
  analyze_keepers(watch, *storage, {});
  copy_in_order(watch, tensor, stream,
                [&] { save_for_keepers(*storage, {}, watch.options.replay_bytes); });
}

void analyze_keepers(Pipeline& watch, const Storage& storage, const Write& write) {
  if (watch.backlog.empty()) return;
  if (const StepPtr last = keeper_to_wait_for(storage, write))
    watch.analyze_while([&] { return last->waiting; });
}

void copy_lent_memory(Pipeline& watch, Step& step) {
  const auto copy = [&](Value& value) {
    if (value.owned || !value.tensor.defined() || !is_lent(value.tensor) || value.arriving ||
        value.storage->weight != nullptr || value.saved.defined() ||
        value.numel * value.tensor.element_size() > kLargeCopy || !intact(step, value).defined()) {
      return;
    }
    const NoHookGuard no_hook;
    throw_if_capturing(value.tensor, stream_of(step));
    copy_in_order(watch, value.tensor, stream_of(step),
                  [&] { value.saved = value.tensor.clone(); });
  };
  for (Value& input : step.inputs) copy(input);
  for (Value& output : step.outputs) copy(output);
}

}  // namespace halfwatch::detail
