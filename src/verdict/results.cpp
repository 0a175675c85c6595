// Where trails end with no op: in a result, in a checked gradient, or in a tensor that nothing
// read.

#include <algorithm>

#include "core/quiet.h"
#include "scan/tensor.h"
#include "verdict/judge.h"

namespace halfwatch::detail {
namespace {

constexpr size_t kMostDropped = 1024;

}  // namespace

/// A GradScaler skips the step if it finds Inf or NaN in a gradient.
void Judge::check_gradients(Step& step, const Carriers& carriers) {
  for (const Value& input : step.inputs) input.storage->gradient = true;
  if (std::ranges::none_of(step.outputs, has_non_finite)) return;
  for (const Carrier& carrier : carriers) {
    for (const Suspect* suspect : carrier.suspects()) {
      if (non_finite(carrier.stats) > 0) convict_as_result(*suspect, carrier.stats);
    }
  }
  docket.skip_step(step);
}

void Judge::convict_as_result(const Suspect& suspect, const Stats& stats) {
  docket.convict(suspect.lead, fault(Effect::in_result, suspect.lead->basis, nullptr, stats));
}

void Judge::judge_result(Step& step, const Carriers& carriers) {
  results_known_ |= step.index == 0;
  if (carriers.empty()) return;
  const Carrier& carrier = carriers[0];
  if (carrier.marked) convict_as_result(*carrier.marked, carrier.stats);
  if (!carrier.damage || carrier.damage->lead->closed()) return;
  const bool may_be_mask = carrier.input->mask && carrier.stats.nan == 0;
  const bool all_of_it = carrier.input->whole && carrier.damage->recipe &&
                         carrier.damage->survey.any() && carrier.damage->survey.harm > Harm::none;
  if (all_of_it || (non_finite(carrier.stats) > 0 && !carrier.marked && !may_be_mask))
    return convict_as_result({carrier.damage->lead_in(*carrier.input), {}}, carrier.stats);
  Value& output = step.outputs[0];
  Found found;
  Signs signs;
  signs.format = output.floating() ? &limits(output.dtype) : nullptr;
  signs.peak = peak(carrier.stats);
  const auto damage = follow_damage(step, output, carriers, signs, found);
  if (damage && damage->survey.harm > Harm::none) convict_as_result(*damage, carrier.stats);
}

/// A suspect that no op has consumed may be a result.
void Judge::retire(Storage& storage, bool alive) {
  const auto marked = std::exchange(storage.marked, nullptr);
  const auto damage = std::exchange(storage.damage, nullptr);
  const auto judge = [&](const Suspect& suspect) {
    if (suspect.use == Use::consumed || (suspect.use == Use::passed_over && !alive)) return;
    // A mask that was cut off from its softmax is no fault.
    if (cut_short_ && &suspect == marked.get() && marked->form == Marked::Form::mask) return;
    if (suspect.use == Use::passed_over && non_finite(suspect.stats) > 0 &&
        !storage.scanned.whole) {
      const Quiet quiet;
      const at::Tensor all = contents(storage);
      const auto now = all.defined() ? scanner_.try_scan(all) : std::nullopt;
      if (now && non_finite(*now) == 0) return;  // it has been overwritten
    }
    const bool flushed = &suspect == damage.get() && suspect.lead->kind() == Kind::underflow &&
                         non_finite(suspect.stats) == 0;
    // Indices that only order the flushed tail of a ranking matter where they are picked.
    const bool indices = suspect.stats.numel == 0;
    if (flushed && indices && suspect.use == Use::passed_over) return;
    // Of a flushed tensor that is no result, such as a cache, small rows may be lost.
    const bool dropped =
        flushed && (suspect.use == Use::unread || suspect.use == Use::passed_over) &&
        (!alive || indices || damage->bound.error <= kTolerance * peak(suspect.stats));
    if (dropped && dropped_.size() < kMostDropped) return dropped_.push_back(suspect);
    convict_as_result(suspect, suspect.stats);
  };
  if (marked) judge(*marked);
  if (!damage) return;
  if (damage->survey.harm > Harm::none) return judge(*damage);
  const bool loose = !damage->complete && damage->bound.error > kTolerance * peak(damage->stats);
  if (loose && damage->use != Use::consumed && (alive || damage->use != Use::passed_over))
    damage->lead.unsettle(*damage->lead->record.op, Obstacle::operand_lost);
}

void Judge::retire_dead(int64_t serial) {
  constexpr size_t kAlways = 16;
  if (listed_.size() > kAlways && listed_.size() < retire_at_) return;
  std::erase_if(listed_, [&](const std::shared_ptr<Storage>& storage) {
    // This step, or one still waiting for its statistics, may have used it.
    if (storage->weak.expired() && std::max(storage->last_use, storage->last_write) < serial)
      retire(*storage, /*alive=*/false);
    storage->listed = storage->suspect();
    return !storage->listed;
  });
  retire_at_ = 2 * listed_.size();
}

void Judge::finish(bool cut_short) {
  cut_short_ |= cut_short;
  for (const auto& waiting : std::exchange(recipes_, {})) {  // they keep storages alive
    if (const auto damage = waiting.lock()) damage->forget_recipe();
  }
  for (const auto& storage : std::exchange(listed_, {})) retire(*storage, !storage->weak.expired());
  for (const Suspect& suspect : std::exchange(dropped_, {})) {
    if (!results_known_) convict_as_result(suspect, suspect.stats);
  }
  docket.convict_postponed();
}

}  // namespace halfwatch::detail
