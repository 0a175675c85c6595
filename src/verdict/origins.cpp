#include "verdict/origins.h"

#include <algorithm>

#include "core/formula.h"
#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

using State = Origin::State;

constexpr int kLongestTrail = 48;
constexpr size_t kMostOperands = 8;
constexpr size_t kMostPostponed = 4096;

bool copies(const Record& record) { return record.op->is(kCopies); }

}  // namespace

Ending ending(Effect effect, Evidence evidence, const Step* step, const Stats& stats) {
  if (step == nullptr || step->recorded) return {effect, evidence, stats};
  const std::string_view op = without_namespace(shown_op(step->op->name, step->scope));
  return {effect, evidence, stats, std::string(op), step->index};
}

Clear cleared(const Proof& proof, Effect effect, const Step* step) {
  return {proof, ending(effect, proof.evidence(), step)};
}

void Origin::place_at(const Place* inside, const Step& step) {
  if (inside == nullptr) return;
  record.op = inside->op;
  record.scope = below(step.caller, inside->module);
  stack = with_compiled_lines(stack, inside->lines);
}

Provenance Provenance::through(const Step& step, const std::optional<Trial>& trial) const {
  if (step.recorded || step.index == 0 || step.index == origin_->record.index || origin_->closed())
    return *this;
  const auto before = last_ && last_->length == kLongestTrail ? last_->before : last_;
  Provenance next = *this;
  next.last_ =
      std::make_shared<Hop>(before, record_of(step), trial, before ? before->length + 1 : 1);
  return next;
}

bool Provenance::only_copied(bool or_mapped) const {
  const auto keeps = [&](const Record& record) {
    const std::vector<Parameter>& parameters = record.op->parameters;
    return copies(record) || (or_mapped && record.op->maps_elements()) ||
           (!parameters.empty() && parameters[0].handling.any(Handling::cleans_nan));
  };
  const Hop* hop = last_.get();
  while (hop != nullptr && keeps(hop->record)) hop = hop->before.get();
  return hop == nullptr && keeps(origin_->record);
}

void Provenance::write_trail() const {
  std::vector<Record>& trail = origin_->trail;
  std::vector<std::optional<Trial>> trials{origin_->trial};
  trail.clear();
  for (const Hop* hop = last_.get(); hop != nullptr; hop = hop->before.get()) {
    trail.insert(trail.begin(), hop->record);
    trials.insert(trials.begin() + 1, hop->trial);
  }
  Tried& tried = origin_->diagnosis.tried;
  if (origin_->trial) tried = summary_of(trials);
  if (tried.stretch > 0) {
    const Record& end = trail[*tried.stretch - 1];
    tried.stretch_end = called(end.op_name(), text_of(end.scope));
  }
  tried.only_stored =
      std::ranges::all_of(trail | std::views::take(tried.stretch.value_or(trail.size())), copies);
}

Provenance OriginTable::describe(const Step& step, const Value* output, Diagnosis diagnosis,
                                 bool minor) const {
  auto origin = std::make_shared<Origin>();
  if (diagnosis.format == nullptr && output != nullptr) diagnosis.format = &limits(output->dtype);
  diagnosis.backward = step.backward;
  diagnosis.fp16_sums = step.fp16_sums;
  diagnosis.optimizer = step.optimizer;
  diagnosis.in_fp32 = step.op->formula != nullptr;
  if (step.op->name.starts_with(kFused)) diagnosis.fused = step.op->short_name();
  origin->diagnosis = std::move(diagnosis);
  origin->record = record_of(step);
  origin->stack = step.call_stack();
  origin->minor = minor;
  origin->excluded = step.excluded;
  const ModuleIndex* model = minor ? nullptr : namer_.model();
  const size_t named = origin->diagnosis.operand;
  for (const Value& input : step.float_inputs()) {
    // Of a long list, the last place goes to the operand that the diagnosis speaks of.
    const bool is_named = static_cast<size_t>(&input - step.inputs.data()) == named;
    if (origin->operands.size() == kMostOperands && !is_named) continue;
    if (origin->operands.size() == kMostOperands) origin->operands.pop_back();
    if (is_named) origin->diagnosis.operand = origin->operands.size();
    const Storage& storage = *input.storage;
    const Stats* stats = input.known();
    const auto* weight = model != nullptr && storage.writer == nullptr
                             ? model->find(identity_of(storage.weak), input.offset)
                             : nullptr;
    origin->operands.push_back({stats != nullptr ? std::optional(*stats) : std::nullopt,
                                input.shape, input.dtype, input.position, storage.writer,
                                storage.writer_index, storage.received, storage.unwritten > 0,
                                weight != nullptr           ? weight->name
                                : storage.weight != nullptr ? *storage.weight
                                                            : ""});
  }
  if (!minor) origin->snapshot = verdicts_.snapshot(step);
  return Provenance(std::move(origin));
}

void OriginTable::commit(const Outcomes& outcomes, const Step* step) {
  for (const auto& [of, is] : outcomes) {
    if (!std::exchange(of->tracked, true)) open_.push_back(of.origin());
    // A small gradient that was flushed does its harm where the optimizer divides by it.
    if (step != nullptr && step->optimizer && !of->closed() && of->kind() == Kind::underflow &&
        !of->diagnosis.optimizer &&
        std::ranges::count(step->outputs, at::kHalf, &Value::dtype) > 0) {
      of->diagnosis.optimizer = step->optimizer;
      of->diagnosis.before_optimizer = true;
    }
    const auto* carry = std::get_if<Carry>(&is);
    const bool harmed =
        std::holds_alternative<Pending>(is) ||
        (carry != nullptr && step != nullptr && std::ranges::any_of(step->outputs, has_non_finite));
    if (harmed && step != nullptr && !of->snapshot && !of->closed())
      of->snapshot = verdicts_.snapshot(*step);
    std::visit([&, &of = of](const auto& outcome) { apply(of, outcome); }, is);
  }
}

void OriginTable::apply(const Provenance& of, const Carry& /*outcome*/) { of->proof.reset(); }

void OriginTable::apply(const Provenance& of, const Clear& outcome) {
  if (of->proof) return;
  of->proof = outcome.proof;
  if (of->state != State::open) return;
  of->diagnosis.ending = outcome.ending;
  of->minor &= !outcome.with_trail;
  if (!of->minor) of.write_trail();
  if (!outcome.with_trail) of->trail.clear();
}

void OriginTable::apply(const Provenance& of, const Pending& outcome) {
  of->proof.reset();
  if (of->closed()) return;
  // The first wrong output is the one to show. A norm's scale shows best in what it scales.
  const Ending& first = of->diagnosis.ending;
  const bool scales = !of->trail.empty() && outcome.ending.index == first.index + 1 &&
                      outcome.ending.stats.zeros > 0 && of->trail.back().op->inverts();
  if ((first.effect == Effect::wrong_output && !scales) || first.effect == Effect::in_output)
    return;
  of.write_trail();
  of->diagnosis.ending = outcome.ending;
  of->minor = false;
  of->state = std::max(of->state, State::pending);
}

void OriginTable::apply(const Provenance& of, const Fault& outcome) {
  if (of->state == State::reported || (of->closed() && !outcome.now)) return;
  if (outcome.ending.effect == Effect::in_weights) {
    of->diagnosis.ending = outcome.ending;
  } else if (of->state != State::pending) {
    apply(of, Pending{outcome.ending});
  } else if (!of->diagnosis.tried.stretch) {
    // The value may be back in range after the first wrong output, which is still the one to show.
    const std::vector<Record> shown = of->trail;
    of.write_trail();
    of->trail = shown;
  }
  const bool waits = !outcome.now && of->diagnosis.backward && of->kind() == Kind::overflow;
  of->state = waits ? State::postponed : State::reported;
  if (!waits) return verdicts_.add(of.origin());
  // All that wait share one fate, so those past the table's end need no place of their own.
  if (postponed_.size() < kMostPostponed) return postponed_.push_back(of.origin());
  of->merged_into = postponed_.back();
}

void OriginTable::apply(const Provenance& of, const Merged& outcome) {
  if (of->state == State::pending) apply(of, Fault{});  // nothing can clear it any more
  if (of->state != State::open) return;
  of->state = State::merged;
  if (outcome.into->merged_into == nullptr) of->merged_into = outcome.into;
}

void OriginTable::apply(const Provenance& of, const Unknown& outcome) {
  if (of->state == State::pending) apply(of, Fault{});
  if (of->state >= State::unsettled) return;
  of->state = State::unsettled;
  of->obstacle = outcome.obstacle;
  of->obstructed_at = outcome.at;
}

void OriginTable::sweep(bool all) {
  constexpr size_t kAlways = 16;
  if (!all && open_.size() > kAlways && open_.size() < sweep_at_) return;
  std::erase_if(open_, [&](const OriginPtr& origin) {
    if (!all && origin.use_count() > 1 && origin->state != State::reported) return false;
    if (!origin->proof && origin->state <= State::pending)
      apply(Provenance(origin), Unknown{origin->record.op, Obstacle::operand_lost});
    if (origin->state == State::pending) origin->diagnosis.ending.effect = Effect::drowned;
    if (origin->state != State::reported && (!origin->minor || origin->state == State::unsettled))
      verdicts_.add(origin);
    return true;
  });
  sweep_at_ = 2 * open_.size();
}

void OriginTable::end_postponement(const Step* skipping) {
  for (const OriginPtr& origin : std::exchange(postponed_, {})) {
    if (origin->state != State::postponed) continue;
    if (skipping == nullptr) {
      apply(Provenance(origin), Fault{origin->diagnosis.ending, /*now=*/true});
      continue;
    }
    origin->state = State::skipped;
    origin->proof = Proof::assumed(Assumption::step_is_skipped);
    origin->diagnosis.ending = ending(Effect::step_skipped, origin->proof->evidence(), skipping);
  }
}

}  // namespace halfwatch::detail
