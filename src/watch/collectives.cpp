#include "watch/collectives.h"

namespace halfwatch::detail {
namespace {

bool is_functional(const Op& op) { return !op.name.starts_with("c10d::"); }

}  // namespace

std::vector<at::Tensor> Collectives::targets(const Call& call) {
  std::vector<at::Tensor> tensors;
  // The classic ops write their first argument if their name ends in "_"; send and barrier do not.
  const Arguments written = is_functional(call.op)        ? call.results
                            : call.op.name.ends_with('_') ? call.args.slice(0, 1)
                                                          : Arguments();
  for (const c10::IValue& value : written) {
    for_each_tensor(value, [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

void Collectives::started(const Call& call, const Step& step) {
  prune();
  // A work holds its buffers. Those that nothing reads, such as a sender's, must not pile up.
  for (Flight& flight : flights_) {
    if (!flight.held || std::ranges::none_of(step.outputs, on_gpu)) continue;
    if (!is_completed(flight.held)) break;
    flight.held.reset();
  }
  const auto work = work_in(call.results);
  for (const Value& output : step.float_outputs()) {
    Flight flight{step.op, WeakTensor(output.tensor.getIntrusivePtr()), output.storage, step.serial,
                  is_functional(call.op) && !call.op.short_name().starts_with("wait_tensor")};
    if (work) flight.work.emplace(work);
    if (on_gpu(output)) flight.held = work;
    flights_.push_back(std::move(flight));
  }
}

void Collectives::prune() {
  std::erase_if(flights_, [](const Flight& flight) {
    return flight.tensor.expired() || flight.storage->last_write > flight.serial ||
           flight.storage->last_use > flight.serial;
  });
}

bool Collectives::complete(const Flight& flight) {
  if (flight.awaited) return false;
  const auto work = flight.work ? flight.work->lock() : nullptr;
  if (!work) return true;
  if (!is_completed(work)) return false;
  // Gloo's work is complete before its copy to the GPU is.
  if (flight.held) synchronize(work);
  return true;
}

bool Collectives::in_flight(const Storage& storage) {
  prune();
  return std::ranges::any_of(flights_, [&](const Flight& flight) {
    return flight.storage.get() == &storage && !complete(flight);
  });
}

std::vector<Collectives::Arrival> Collectives::unread() {
  prune();
  std::vector<Arrival> arrivals;
  for (const Flight& flight : std::exchange(flights_, {})) {
    at::Tensor tensor(flight.tensor.lock());
    if (tensor.defined()) arrivals.push_back({flight.op, std::move(tensor), complete(flight)});
  }
  return arrivals;
}

}  // namespace halfwatch::detail
