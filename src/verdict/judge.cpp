#include "verdict/judge.h"

#include <fmt/format.h>

#include <algorithm>

#include "hook/quiet.h"
#include "report/words.h"
#include "scan/summary.h"
#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

bool is_auxiliary(const Step& step, const Value& output) {
  return output.position > 0 && step.op->is(kAuxiliary);
}

bool spoiled(const Value& output) {
  return output.ticket.stats && non_finite(*output.ticket.stats) > 0;
}

}  // namespace

void Judge::judge(Step& step) {
  begin(step.serial);
  if (step.op->is(kAllocates)) {
    for (const Value& output : step.outputs) output.storage->unwritten = true;
    return;
  }
  c10::SmallVector<TaintPtr, 1> taints(step.outputs.size());
  Carriers carriers;
  const bool any_spoiled = std::ranges::any_of(step.outputs, [&](const Value& output) {
    return spoiled(output) && !is_auxiliary(step, output);
  });
  // The ops inside have been judged; what is left is a fault in the custom op's own code.
  const auto followed = [](const Value& output) { return output.storage->taint != nullptr; };
  if (step.seen_inside && (!any_spoiled || std::ranges::any_of(step.outputs, followed))) return;
  if (!step.op->is(kCollective)) {
    carriers = find_carriers(step, any_spoiled);
    examine(step, carriers, taints);
  }
  for (const TaintPtr& taint : taints) {
    hold(taint);
    // Under `strict` it is a finding however it ends, so the program can be stopped right here.
    if (options_.strict && options_.synchronous && taint && taint->origin) {
      convict(taint->origin, {}, fmt::format("the output {}", damage(taint->stats)));
    }
  }
  for (size_t i = 0; i < taints.size(); ++i) remember(step, step.outputs[i], std::move(taints[i]));
  for (const Carrier& carrier : carriers) release(*carrier.taint);
}

void Judge::examine(Step& step, Carriers& carriers, std::span<TaintPtr> taints) {
  bool passed_on = false;
  for (size_t i = 0; i < taints.size(); ++i) {
    Value& output = step.outputs[i];
    if (!spoiled(output) || is_auxiliary(step, output)) continue;
    const Quiet quiet;
    taints[i] = pass_on(step, output, carriers);
    passed_on = true;
  }
  if (!passed_on && !carriers.empty()) {
    const Quiet quiet;
    TaintPtr next = absorb(step, carriers);
    if (next) taints[0] = std::move(next);
  }
  for (size_t i = 0; i < taints.size(); ++i) {
    Value& output = step.outputs[i];
    if (taints[i] || !output.ticket.stats) continue;
    if (!is_auxiliary(step, output)) {
      if (!spoiled(output)) taints[i] = finite_suspect(step, output);
    } else if (spoiled(output)) {
      taints[i] = std::make_shared<Taint>(Taint{.origin = taints[0] ? taints[0]->origin : nullptr,
                                                .stats = *output.ticket.stats,
                                                .auxiliary = true});
    }
  }
}

void Judge::remember(Step& step, Value& output, TaintPtr taint) {
  Storage& storage = *output.storage;
  const std::optional<Stats>& stats = output.ticket.stats;
  // These two look at the operands' records, which may be the very ones replaced below.
  auto flush = stats && stats->zeros > 0 && !taint ? flush_origin(step, output) : nullptr;
  Narrowing narrowing(*step.op, step.index, output.dtype);
  for (const Value& input : step.inputs)
    narrowing.add(input.dtype, std::ssize(input.shape), input.storage.get());
  storage.narrowed = narrowing.result();
  const bool copies_unwritten =
      step.op->is(kCopies) &&
      std::ranges::any_of(step.inputs, [](const Value& input) { return input.storage->unwritten; });
  storage.unwritten = copies_unwritten || (storage.unwritten && !output.whole);
  if (flush || output.whole) storage.flush = std::move(flush);
  storage.writer = step.op;
  storage.writer_index = step.index;
  storage.keep(stats, output.dtype, output.offset, output.whole);
  storage.received = step.op->is(kCollective) || (storage.received && !output.whole);
  storage.excluded = step.excluded && !stats;

  if (storage.taint && !(taint && !taint->origin && !output.whole && storage.taint->origin)) {
    if (taint) {
      retire(storage, /*alive=*/!output.whole);
    } else {
      overwrite_taint(step, output);
    }
  }
  if (taint && !storage.taint) {
    storage.taint = std::move(taint);
    if (std::ranges::find(tainted_, output.storage) == tainted_.end())
      tainted_.push_back(output.storage);
  }
}

/// Clean or unknown values were written over some or all of a tainted storage.
void Judge::overwrite_taint(Step& step, Value& output) {
  Storage& storage = *output.storage;
  Taint& taint = *storage.taint;
  if (taint.shadow) shadow_bytes_ -= std::exchange(taint.shadow, std::nullopt)->bytes();
  if (step.op->is(kCollective)) return;
  if (output.whole) {
    taint.consumed |= taint.origin && taint.origin->sentinel;
    return retire(storage, /*alive=*/false);
  }
  const Quiet quiet;
  const at::Tensor tensor = intact(step, output);
  const bool remains = taint.form == Taint::Form::special &&
                       (!tensor.defined() || non_finite(scanner_.scan(whole_storage(tensor))) > 0);
  if (remains) {
    taint.passed_over |= !tensor.defined();
  } else {
    taint.consumed = true;
    retire(storage, /*alive=*/true);
  }
}

void Judge::hold(const TaintPtr& taint) {
  if (taint && taint->origin) ++taint->origin->carriers;
}

void Judge::release(const Taint& taint) {
  const std::shared_ptr<Origin>& origin = taint.origin;
  if (!origin || --origin->carriers > 0 || origin->convicted || origin->merged) return;
  if (origin->finding.consequence.empty())
    origin->finding.consequence = "harmless: it was discarded";
  ledger_.note(origin);
}

void Judge::retire(Storage& storage, bool alive) {
  const TaintPtr taint = std::exchange(storage.taint, nullptr);
  if (taint->shadow) shadow_bytes_ -= std::exchange(taint->shadow, std::nullopt)->bytes();
  // A mask that an exception cut off from its softmax is no fault.
  const bool excused = taint->consumed || taint->auxiliary || (taint->passed_over && !alive) ||
                       (taint->form == Taint::Form::zeroed && !taint->matters) ||
                       (last_op_threw_ && only_neg_inf(taint->stats));
  if (taint->origin && !excused) {
    convict(taint->origin, taint->trail, fmt::format("the result {}", damage(taint->stats)));
  }
  release(*taint);
}

void Judge::retire_dead(int64_t serial) {
  constexpr size_t kAlways = 16;
  if (tainted_.size() > kAlways && tainted_.size() < retire_at_) return;
  tainted_.remove_if([&](const std::shared_ptr<Storage>& storage) {
    // This step, or one still waiting for its statistics, may have read it.
    const bool dead = storage->weak.expired() && storage->last_use < serial;
    if (dead && storage->taint) retire(*storage, /*alive=*/false);
    return !storage->taint;
  });
  retire_at_ = 2 * tainted_.size();
}

void Judge::result(Step& step) {
  const Quiet quiet;
  for (const Carrier& carrier : find_carriers(step, /*spoiled=*/true)) {
    const Taint& taint = *carrier.taint;
    if (taint.origin && !taint.auxiliary && (taint.form != Taint::Form::zeroed || taint.matters)) {
      convict(taint.origin, taint.trail, fmt::format("the result {}", damage(carrier.stats)));
    }
    release(taint);
  }
}

void Judge::finish() {
  for (const auto& storage : std::exchange(tainted_, {})) {
    if (storage->taint) retire(*storage, /*alive=*/!storage->weak.expired());
  }
}

}  // namespace halfwatch::detail
