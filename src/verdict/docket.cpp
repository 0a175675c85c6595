#include "verdict/docket.h"

#include <algorithm>

#include "core/formula.h"
#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

using State = Origin::State;

constexpr int kLongestTrail = 48;
constexpr size_t kMostOperands = 8;
constexpr size_t kMostPostponed = 4096;

}  // namespace

Outcome fault(Effect effect, Evidence evidence, const Step* step, const Stats& stats) {
  if (step == nullptr || step->recorded) return {effect, evidence, stats};
  return {effect, evidence, stats, std::string(step->op->short_name()), step->index};
}

Lead::Lead(OriginPtr origin, Verdicts& verdicts)
    : case_(std::make_shared<Case>(std::move(origin), &verdicts)) {}

Lead::Case::~Case() {
  const State state = origin->state;
  if (state == State::accused) origin->diagnosis.outcome.effect = Effect::drowned;
  try {
    if (state == State::unsettled || state == State::skipped ||
        ((state == State::acquitted || state == State::accused) && !origin->routine)) {
      verdicts->closed(origin);
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): a destructor cannot throw
  }
}

Lead Lead::through(const Step& step, bool in_range) const {
  const Origin& from = *origin();
  if (step.recorded || step.index == 0 || step.index == from.record.index || from.closed())
    return *this;
  const auto before = last_ && last_->length == kLongestTrail ? last_->before : last_;
  Lead next = *this;
  next.last_ =
      std::make_shared<Hop>(before, record_of(step), in_range, before ? before->length + 1 : 1);
  return next;
}

bool Lead::only_copied() const {
  for (const Hop* hop = last_.get(); hop != nullptr; hop = hop->before.get()) {
    if (!hop->record.op->is(kCopies)) return false;
  }
  return origin()->record.op->is(kCopies | kCleansNan);
}

void Lead::place_at(const Place* inside, const Step& step) const {
  if (inside == nullptr) return;
  Origin& moved = *origin();
  moved.record.op = inside->op;
  moved.record.scope = below(step.caller, inside->module);
  moved.stack = with_compiled_lines(moved.stack, inside->lines);
  moved.diagnosis.cast = inside->op->is(kCasts);
}

void Lead::acquit(const Step& step, Effect effect, Evidence evidence) const {
  if (origin()->state != State::open) return;
  origin()->state = State::acquitted;
  origin()->diagnosis.outcome = fault(effect, evidence, &step, {});
}

void Lead::obstruct(const Op& at, Obstacle obstacle) const {
  if (origin()->obstructed_at != nullptr) return;
  origin()->obstacle = obstacle;
  origin()->obstructed_at = &at;
}

void Lead::unsettle(const Op& at, Obstacle obstacle) const {
  obstruct(at, obstacle);
  origin()->state = std::max(origin()->state, State::unsettled);
}

Lead Docket::open(const Step& step, const Value* output, Diagnosis diagnosis, bool routine) {
  auto origin = std::make_shared<Origin>();
  if (diagnosis.format == nullptr && output != nullptr) diagnosis.format = &limits(output->dtype);
  diagnosis.cast = step.op->is(kCasts);
  diagnosis.backward = step.backward;
  diagnosis.fp16_sums = step.fp16_sums;
  diagnosis.in_fp32 = step.op->formula != nullptr;
  if (step.op->name.starts_with(kFused)) diagnosis.fused = step.op->short_name();
  origin->diagnosis = std::move(diagnosis);
  origin->record = record_of(step);
  origin->stack = step.call_stack();
  origin->routine = routine;
  origin->excluded = step.excluded;
  const ModuleIndex* model = routine ? nullptr : namer_.model();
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
                             ? model->find(storage.weak._unsafe_get_target(), input.offset)
                             : nullptr;
    origin->operands.push_back({stats != nullptr ? std::optional(*stats) : std::nullopt,
                                input.shape, input.dtype, input.position, storage.writer,
                                storage.writer_index, storage.received, storage.unwritten > 0,
                                weight != nullptr           ? weight->name
                                : storage.weight != nullptr ? *storage.weight
                                                            : ""});
  }
  Lead lead(std::move(origin), verdicts_);
  if (!routine) capture(lead, step);
  return lead;
}

void Docket::capture(const Lead& lead, const Step& step) {
  if (!lead->snapshot && !lead->closed()) lead->snapshot = verdicts_.snapshot(step);
}

void Docket::write_trail(const Lead& lead) {
  std::vector<Record>& trail = lead->trail;
  Diagnosis& diagnosis = lead->diagnosis;
  trail.clear();
  for (const Lead::Hop* hop = lead.last_.get(); hop != nullptr; hop = hop->before.get()) {
    trail.insert(trail.begin(), hop->record);
    if (hop->in_range) diagnosis.back_in_range = hop->length - 1;
  }
  diagnosis.only_stored = std::ranges::all_of(
      trail | std::views::take(diagnosis.back_in_range.value_or(trail.size()) + 1),
      [](const Record& one) { return one.op->is(kCopies); });
}

void Docket::note(const Lead& lead, Outcome outcome) {
  if (lead->state != State::open) return;
  write_trail(lead);
  lead->state = State::acquitted;
  lead->routine = false;
  lead->diagnosis.outcome = std::move(outcome);
}

void Docket::merge(const Lead& lead) {
  if (lead->state == State::accused) convict(lead, {});
  lead->state = std::max(lead->state, State::merged);
}

void Docket::accuse(const Lead& lead, Outcome outcome) {
  if (lead->closed() || lead->diagnosis.outcome.effect == Effect::wrong_output) return;
  write_trail(lead);
  lead->diagnosis.outcome = std::move(outcome);
  lead->routine = false;
  lead->state = std::max(lead->state, State::accused);
}

void Docket::convict(const Lead& lead, Outcome outcome, bool now) {
  Origin& origin = *lead.origin();
  if (origin.state == State::convicted || (origin.closed() && !now)) return;
  if (outcome.effect == Effect::in_weights) {
    origin.diagnosis.outcome = std::move(outcome);
  } else {
    accuse(lead, std::move(outcome));
  }
  const bool waits = !now && origin.diagnosis.backward && origin.kind() == Kind::overflow;
  origin.state = waits ? State::postponed : State::convicted;
  any_convicted_ |= !origin.excluded;
  if (!waits) return verdicts_.convicted(lead.origin());
  postponed_.push_back(lead);
  if (postponed_.size() > kMostPostponed) convict_postponed();
}

void Docket::extend(const Lead& lead, const Step& step, const Stats& stats) {
  Outcome& outcome = lead->diagnosis.outcome;
  if (outcome.effect != Effect::wrong_output || lead->trail.empty()) return;
  const Record& last = lead->trail.back();
  const auto reads_last = [&](const Value& input) {
    return input.storage->writer_index == last.index;
  };
  if (!last.op->is(kPole) || last.op->is(kDivides) || !step.op->is(kProduct) || stats.zeros == 0 ||
      std::ranges::none_of(step.inputs, reads_last)) {
    return;
  }
  lead->trail.push_back(record_of(step));
  outcome = fault(outcome.effect, outcome.evidence, &step, stats);
}

void Docket::skip_step(const Step& step) {
  for (const Lead& lead : std::exchange(postponed_, {})) {
    if (lead->state != State::postponed) continue;
    lead->state = State::skipped;
    lead->diagnosis.outcome = fault(Effect::step_skipped, Evidence::bound, &step, {});
  }
}

void Docket::convict_postponed() {
  for (const Lead& lead : std::exchange(postponed_, {})) {
    if (lead->state == State::postponed) convict(lead, lead->diagnosis.outcome, /*now=*/true);
  }
}

}  // namespace halfwatch::detail
