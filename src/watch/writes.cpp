// Before memory is overwritten or freed: what the steps that may be replayed still need of it.

#include "core/quiet.h"
#include "scan/backend.h"
#include "scan/tensor.h"
#include "watch/session.h"

namespace halfwatch::detail {

/// An in-place op keeps a copy of what it overwrites if it may have to be replayed, and so do the
/// earlier steps that read it.
void Session::before_write(Step& step) {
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
    const bool in_place = step.op->parameters[0].written && !step.op->is(kAllocates | kCustom);
    Write write = in_place ? Write::to(tensor, step.serial) : Write();
    if (step.scattered) write.bytes = step.inputs.back().numel * tensor.element_size();
    if (is_plain(tensor)) bytes += std::min(write.bytes, tensor.numel() * tensor.element_size());
    Storage* storage = storages_.find(tensor);
    if (storage == nullptr) return;
    backlog_.make_steps(*storage);
    if (step.scattered || (is_plain(tensor) && !covers_storage(tensor))) storage->made_at = -1;
    targets.push_back({storage, tensor, write});
  });
  std::ranges::sort(targets, {}, &Target::storage);
  for (const Target& target : targets) judge_keepers(*target.storage, target.write);
  catch_up(/*room=*/bytes);
  const auto damaged = [](const Value& input) {
    return input.storage->damage && !input.storage->damage->lead->closed();
  };
  // While earlier steps wait, the records are not up to date.
  const bool needed = !options.capture_dir.empty() ||
                      (replayable(step) && !step.scattered &&
                       (!shortcuts || !backlog_.empty() || !Backlog::ready(step) ||
                        std::ranges::any_of(step.inputs, damaged) || can_leave_range(step)));
  const Quiet quiet;
  int64_t room = needed ? options.replay_bytes : 0;
  for (Value& input : step.inputs) {
    const auto same = std::ranges::equal_range(targets, input.storage.get(), {}, &Target::storage);
    if (same.empty()) continue;
    room -= static_cast<int64_t>(input.tensor.nbytes());
    if (room < 0) break;
    copy_in_order(input.tensor, stream_of(step), [&] {
      input.saved = input.tensor.clone();
      detail::save_for_keepers(*input.storage, same[0].write, options.replay_bytes, &input);
    });
  }
  if (analysis_ != nullptr) analysis_->before(step);
  for (const Target& target : targets) {
    if (target.storage->keepers.empty()) continue;
    copy_in_order(target.tensor, stream_of(step), [&] {
      detail::save_for_keepers(*target.storage, target.write, options.replay_bytes);
    });
  }
  for (const Target& target : targets) target.storage->last_write = step.serial;
}

void Session::save_for_keepers(const at::Tensor& tensor, std::optional<void*> stream) {
  Storage* storage = storages_.find(tensor);
  if (storage != nullptr) backlog_.make_steps(*storage);
  if (storage == nullptr || storage->keepers.empty()) return;
  throw_if_capturing(tensor, stream);
  judge_keepers(*storage, {});
  copy_in_order(tensor, stream,
                [&] { detail::save_for_keepers(*storage, {}, options.replay_bytes); });
}

void Session::judge_keepers(const Storage& storage, const Write& write) {
  if (backlog_.empty()) return;
  if (const StepPtr last = keeper_to_wait_for(storage, write))
    judge_while([&] { return last->waiting; });
}

void Session::copy_in_order(const at::Tensor& like, std::optional<void*> stream,
                            c10::function_ref<void()> copy) {
  if (like.device().type() != backend::kType) return copy();
  if (stream) {
    backend::on_stream(like.device(), *stream, copy);
  } else {
    copy();
  }
  scanner.order_reads_after(like.device(), stream);
}

/// The program may free such memory once the op has returned. Of a large tensor, such as a weight,
/// it is trusted for as long as the program keeps the tensor.
void Session::copy_lent_memory(Step& step) {
  const auto copy = [&](Value& value) {
    if (value.resizable || !value.tensor.defined() || !is_lent(value.tensor) || value.arriving ||
        value.storage->weight != nullptr || value.saved.defined() ||
        value.numel * value.tensor.element_size() > kLargeCopy || !intact(step, value).defined()) {
      return;
    }
    const Quiet quiet;
    throw_if_capturing(value.tensor, stream_of(step));
    copy_in_order(value.tensor, stream_of(step), [&] { value.saved = value.tensor.clone(); });
  };
  for (Value& input : step.inputs) copy(input);
  for (Value& output : step.outputs) copy(output);
}

}  // namespace halfwatch::detail
