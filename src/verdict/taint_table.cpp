#include "verdict/taint_table.h"

#include "torch_private/no_hook.h"
#include "verdict/rework.h"

namespace halfwatch::detail {

namespace {

/// Clears the origins that have had elements in the taint, and have no wrong one among those
/// `held`.
void clear_overwritten(const ShadowTaint& taint, Sources held, const Step* step,
                       Outcomes& outcomes) {
  held.erase(std::ranges::remove(held, Harm::none, &Source::harm).begin(), held.end());
  for (const Source& source : taint.sources) {
    const auto gone = Proof::by_absence(count_of(source, held));
    if (source.count > 0 && gone)
      outcomes.push_back({source.provenance, cleared(*gone, Effect::overwritten, step)});
  }
}

/// What a replay is still needed for, it can do only while the program keeps its operands.
void release(ShadowTaint& taint) {
  work_out_for_good(taint);
  if (taint.complete || (taint.marks && (taint.harm == Harm::none || taint.marks->exact())))
    return taint.deferred.reset();
  let_go(*taint.deferred->kept);
}

bool holds_operands(const ShadowTaint* taint) {
  return taint != nullptr && taint->deferred && taint->deferred->kept->kept->budget != nullptr;
}

/// Not if it frees little of a large `excess`, or little for the elements that it must work out.
bool is_worth_releasing(const ShadowTaint& taint, int64_t excess) {
  constexpr int64_t kShare = 8;
  constexpr int64_t kLongReplay = int64_t{1} << 20;
  const Step& step = *taint.deferred->kept;
  const int64_t freed = bytes_held(step);
  return (freed * kShare > excess || excess * kShare <= taint.budget().bytes) &&
         step.outputs[taint.deferred->output].numel <= std::max(freed, kLongReplay);
}

bool is_small(const ShadowTaint& taint) {
  return taint.bound.error <= kTolerance * std::max(peak(taint.stats), taint.scale);
}

}  // namespace

bool TaintTable::may_be_wrong(const Storage& storage) const {
  const ShadowTaint* const taint = storage.shadow_taint.get();
  if (storage.stats_taint || taint == nullptr) return storage.stats_taint != nullptr;
  if (taint->harm == Harm::none) return !taint->complete && !is_small(*taint);
  const bool only_flushed = std::ranges::all_of(taint->sources_in(nullptr), [](const Source& one) {
    return one.harm == Harm::none || (one.provenance->kind() == Kind::underflow && !one.non_finite);
  });
  // The order of a ranking's flushed tail, and the small rows of a cache beside what is returned,
  // matter only where an op reads them.
  const bool indices = taint->stats.numel == 0;
  return !(only_flushed && (indices || (results_known && is_small(*taint))));
}

Fault in_result(const Provenance& provenance, const Stats& stats) {
  return {ending(Effect::in_result, provenance->basis, nullptr, stats)};
}

void TaintTable::write(const Step& step, const Value& output, Flow flow, Outcomes& outcomes) {
  Storage& storage = *output.storage;
  if (flow.shadow && flow.shadow->deferred) defer(flow.shadow);
  if (step.collective) {
    // What it holds now is the work of all ranks, so its true values are gone.
    const auto taint = std::exchange(storage.shadow_taint, nullptr);
    if (taint && non_finite(taint->stats) > 0) {
      storage.stats_taint = std::make_shared<StatsTaint>(Taint{taint->provenance, taint->stats});
    } else if (taint && taint->harm > Harm::none) {
      outcomes.push_back({taint->provenance, Unknown{step.op, Obstacle::not_repeatable}});
    }
  } else if (output.whole) {
    const auto& old = storage.stats_taint;
    if (old && old->provenance->diagnosis.cause == Cause::nan_literal) {
      old->use = Use::consumed;  // it was written only to be overwritten
      outcomes.push_back({old->provenance,
                          cleared(Proof::overwritten(output).value(), Effect::overwritten, &step)});
    }
    if (storage.tainted()) retire(storage, /*alive=*/false, outcomes);
    storage.shadow_taint = std::move(flow.shadow);
    storage.stats_taint = std::move(flow.by_stats);
  } else {
    write_part(step, output, std::move(flow), outcomes);
  }
  end_write(step, output);
  if (storage.tainted() && !std::exchange(storage.listed, true)) listed_.push_back(output.storage);
}

void TaintTable::write_part(const Step& step, const Value& output, Flow flow, Outcomes& outcomes) {
  Storage& storage = *output.storage;
  const Use use = step.compiled ? Use::unread : Use::passed_over;
  auto& shadow = storage.shadow_taint;
  if (shadow && shadow->dtype != output.dtype) retire(storage, /*alive=*/true, outcomes);
  const auto sum = ShadowTaint::overwritten(shadow, output, flow.shadow, use);
  if (shadow && !sum) clear_overwritten(*shadow, {}, &step, outcomes);
  // Until its writes are replayed, one origin stands for all that have done harm in it.
  for (const auto& part : {shadow, flow.shadow}) {
    for (const Source& one :
         part && sum && !sum->complete ? part->sources_in(nullptr) : Sources()) {
      if (one.harm > Harm::none && one.provenance->state == Origin::State::open &&
          one.provenance.origin() != sum->provenance.origin())
        outcomes.push_back({one.provenance, Merged{sum->provenance.origin()}});
    }
  }
  shadow = sum;
  auto& kept = storage.stats_taint;
  auto& other = flow.by_stats;
  if (kept) kept->use = std::max(kept->use, use);
  if (other && (!kept || kept->form == StatsTaint::Form::zeros ||
                blame_priority(other->provenance, other->stats) >=
                    blame_priority(kept->provenance, kept->stats)))
    std::swap(kept, other);
  if (other && other->provenance.origin() != kept->provenance.origin())
    outcomes.push_back({other->provenance, Merged{kept->provenance.origin()}});
}

/// Keeps what is needed to work out the true values later.
void TaintTable::defer(const std::shared_ptr<ShadowTaint>& taint) {
  taint->keep_replay();
  if (budget_.bytes == 0) taint->deferred.reset();
  if (!taint->deferred) return;
  // One that cannot fit must not push out all the others first.
  if (bytes_held(*taint->deferred->kept) > budget_.patches.room()) release(*taint);
  if (deferred_.size() >= sweep_deferred_at_) {
    std::erase_if(deferred_, [](const auto& waiting) { return waiting.expired(); });
    sweep_deferred_at_ = 2 * deferred_.size() + 16;
  }
  deferred_.push_back(taint);
}

void TaintTable::trim(int64_t held) {
  constexpr size_t kMostDeferred = 16384;
  const auto excess = [&] {
    return budget_.operands.used() - std::max<int64_t>(budget_.patches.room() - held, 0);
  };
  for (; deferred_.size() > kMostDeferred; deferred_.pop_front()) {
    const auto oldest = deferred_.front().lock();
    if (holds_operands(oldest.get())) release(*oldest);
    if (oldest) oldest->deferred.reset();
  }
  for (const bool any : {false, true}) {
    for (auto next = deferred_.begin(); next != deferred_.end() && excess() > 0;) {
      const auto taint = next->lock();
      const bool holds = holds_operands(taint.get());
      if (holds && !any && !is_worth_releasing(*taint, excess())) {
        ++next;
        continue;
      }
      if (holds) release(*taint);
      next = deferred_.erase(next);
    }
  }
}

/// For a taint that ops have not consumed.
std::optional<Proof> TaintTable::not_a_result(const Taint& taint, Storage& storage, bool alive) {
  if (taint.use != Use::passed_over) return std::nullopt;
  if (!alive) return Proof::assumed(Assumption::not_a_result);
  if (non_finite(taint.stats) == 0 || storage.scanned.whole) return std::nullopt;
  const NoHookGuard no_hook;
  const at::Tensor all = contents(storage);
  const auto now = all.defined() ? scanner_.try_scan(all) : std::nullopt;
  return now ? Proof::by_absence(non_finite(*now)) : std::nullopt;  // it may have been overwritten
}

void TaintTable::retire(const ShadowTaint& taint, Storage& storage, bool alive,
                        Outcomes& outcomes) {
  constexpr size_t kMostDropped = 1024;
  if (taint.use == Use::consumed || taint.clipped_for != nullptr) return;
  const bool small = is_small(taint);
  if (taint.harm == Harm::none) {
    if (!taint.complete && !small && (alive || taint.use != Use::passed_over))
      outcomes.push_back(
          {taint.provenance, Unknown{taint.provenance->record.op, Obstacle::operand_lost}});
    return;
  }
  const std::optional<Proof> unused = not_a_result(taint, storage, alive);
  const Sources held = taint.sources_in(nullptr);
  if (taint.complete) clear_overwritten(taint, held, nullptr, outcomes);
  for (const Source& source : held) {
    const Provenance& provenance = source.provenance;
    if (source.harm == Harm::none) continue;
    const bool flushed = provenance->kind() == Kind::underflow && !source.non_finite;
    // Indices that only order the flushed tail of a ranking matter where they are picked.
    const bool indices = taint.stats.numel == 0;
    // Nor is a dead tensor taken for a result for its subnormals alone.
    const bool only_coarse = !indices && !alive && taint.stats.zeros == 0 &&
                             taint.use == Use::unread &&
                             peak(taint.stats) < provenance->diagnosis.format->min_normal &&
                             provenance->state != Origin::State::pending;
    if (unused || (flushed && (only_coarse || (indices && taint.use == Use::passed_over)))) {
      outcomes.push_back(
          {provenance, cleared(unused.value_or(Proof::assumed(Assumption::not_a_result)),
                               Effect::discarded, nullptr)});
    } else if (!flushed || (taint.use != Use::unread && taint.use != Use::passed_over) ||
               (alive && !indices && !small)) {
      outcomes.push_back({provenance, in_result(provenance, taint.stats)});
    } else if (dropped_.size() < kMostDropped) {
      // Of a flushed tensor that is no result, such as a cache, small rows may be lost.
      dropped_.push_back({provenance, taint.stats});
    } else {  // all that wait share one fate
      outcomes.push_back({provenance, Merged{dropped_.back().provenance.origin()}});
    }
  }
}

void TaintTable::retire(Storage& storage, bool alive, Outcomes& outcomes) {
  for (const Taint* taint :
       std::array<const Taint*, 2>{storage.stats_taint.get(), storage.shadow_taint.get()}) {
    if (!alive && taint != nullptr && non_finite(taint->stats) > 0 &&
        !(storage.lineage.mask && only_neg_inf(taint->stats)))
      last_gone_ = *taint;
  }
  if (const auto taint = std::exchange(storage.stats_taint, nullptr);
      taint && taint->use != Use::consumed) {
    std::optional<Proof> proof = not_a_result(*taint, storage, alive);
    const Effect effect = proof ? Effect::discarded : Effect::masked_result;
    if (!proof) proof = taint->as_result(taint->stats);
    // A mask that was cut off from its softmax is no fault.
    if (!proof && cut_short && taint->form == StatsTaint::Form::mask)
      proof = Proof::by_mask(taint->scale);
    outcomes.push_back({taint->provenance, in_result(taint->provenance, taint->stats)});
    if (proof) outcomes.back().is = cleared(*proof, effect, nullptr);
  }
  if (const auto taint = std::exchange(storage.shadow_taint, nullptr))
    retire(*taint, storage, alive, outcomes);
}

void TaintTable::retire_dead(int64_t serial, Outcomes& outcomes) {
  constexpr size_t kAlways = 16;
  // The replay of a dead tensor still holds its operands, and much memory is worth a look.
  constexpr int64_t kBytesForALook = int64_t{256} << 10;
  if (listed_.size() > kAlways && listed_.size() < retire_at_ &&
      std::ssize(listed_) * kBytesForALook > budget_.operands.used())
    return;
  std::erase_if(listed_, [&](const std::shared_ptr<Storage>& storage) {
    // This step, or one still waiting for its statistics, may have used it.
    if (storage->weak.expired() && std::max(storage->last_use, storage->last_write) < serial)
      retire(*storage, /*alive=*/false, outcomes);
    storage->listed = storage->tainted();
    return !storage->listed;
  });
  retire_at_ = 2 * listed_.size();
}

std::vector<const Storage*> TaintTable::tainted_storages() const {
  std::vector<const Storage*> found;
  for (const auto& storage : listed_) {
    if (storage->tainted() && !storage->weak.expired()) found.push_back(storage.get());
  }
  return found;
}

void TaintTable::retire_all(Outcomes& outcomes) {
  for (const auto& waiting : std::exchange(deferred_, {})) {  // they keep storages alive
    if (const auto taint = waiting.lock()) taint->deferred.reset();
  }
  for (const auto& storage : std::exchange(listed_, {}))
    retire(*storage, !storage->weak.expired(), outcomes);
  if (const auto taint = std::exchange(last_gone_, {}); taint && non_finite_returned)
    outcomes.push_back({taint->provenance, in_result(taint->provenance, taint->stats)});
  for (const Taint& taint : std::exchange(dropped_, {})) {
    outcomes.push_back({taint.provenance, in_result(taint.provenance, taint.stats)});
    if (results_known)
      outcomes.back().is =
          cleared(Proof::assumed(Assumption::not_a_result), Effect::discarded, nullptr);
  }
}

}  // namespace halfwatch::detail
