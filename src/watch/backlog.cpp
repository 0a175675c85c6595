#include "watch/backlog.h"

#include <algorithm>

namespace halfwatch::detail {

bool Backlog::ready(const Step& step) {
  const auto arrived = [](const Value& value) { return value.ticket.ready(); };
  return std::ranges::all_of(step.outputs, arrived) && std::ranges::all_of(step.inputs, arrived) &&
         step.done.ready() && step.row_peaks.ready() && step.row_zeros.ready();
}

void Backlog::redeem(Step& step) {
  for (Value& input : step.inputs) input.ticket.redeem();
  for (Value& output : step.outputs) output.ticket.redeem();
  step.done.redeem();
  step.row_peaks.redeem();
  step.row_zeros.redeem();
}

bool Backlog::due(int64_t bytes) const {
  if (entries_.empty()) return false;
  const auto& [step, sketch] = entries_.front();
  return entries_.size() > kLongest || budget_.room() < bytes ||
         (sketch ? sketch->ticket.ready() : ready(*step));
}

void Backlog::push(StepPtr step) {
  keep(step, budget_, Until::analyzed);
  step->waiting = true;
  entries_.push_back({std::move(step), nullptr});
}

void Backlog::push(std::shared_ptr<Sketch> sketch) {
  const int64_t place = first_ + std::ssize(entries_);
  for (const Sketch::Operand& operand : sketch->operands) {
    auto& [begin, end] = operand.storage->sketches;
    if (end <= first_) begin = place;
    end = place + 1;
  }
  const c10::Storage& made = sketch->output().held;
  sketch->charge.emplace(budget_, made.unsafeGetStorageImpl(), static_cast<int64_t>(made.nbytes()));
  entries_.push_back({nullptr, std::move(sketch)});
}

void Backlog::make_step(Entry& entry) {
  entry.step = step_from(std::move(*entry.sketch), budget_);
  entry.step->waiting = true;
  entry.sketch.reset();
}

void Backlog::make_steps(Storage& storage) {
  const auto [begin, end] = std::exchange(storage.sketches, {});
  const auto views = [&](const Sketch::Operand& operand) {
    return operand.storage.get() == &storage;
  };
  for (int64_t place = std::max(begin, first_); place < end; ++place) {
    Entry& entry = entries_[place - first_];
    if (entry.sketch && std::ranges::any_of(entry.sketch->operands, views)) make_step(entry);
  }
}

StepPtr Backlog::pop() {
  if (entries_.front().sketch) make_step(entries_.front());
  StepPtr step = std::move(entries_.front().step);
  drop_oldest();
  step->waiting = false;
  return step;
}

}  // namespace halfwatch::detail
