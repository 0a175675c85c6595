#include "watch/collectives.h"

// Only virtual functions are called, so this also links against a LibTorch without c10d.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

namespace halfwatch::detail {
namespace {

c10::intrusive_ptr<torch::CustomClassHolder> holder_of(Arguments values,
                                                       std::string_view class_name) {
  for (const c10::IValue& value : values) {
    if (!value.isObject()) continue;
    const c10::ivalue::Object& object = value.toObjectRef();
    const auto& name = object.type()->name();
    if (name && name->name() == class_name && object.slots().size() == 1 &&
        object.getSlot(0).isCapsule()) {
      return object.getSlot(0).toCapsule();
    }
  }
  return {};
}

c10d::Work& work_of(const c10::intrusive_ptr<torch::CustomClassHolder>& holder) {
  return *static_cast<c10d::Work*>(holder.get());  // NOLINT(*-static-cast-downcast)
}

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

std::optional<int> Collectives::rank(const Call& call) {
  const auto group = holder_of(call.args, "ProcessGroup");
  if (!group) return std::nullopt;
  return static_cast<c10d::ProcessGroup*>(group.get())
      ->getRank();  // NOLINT(*-static-cast-downcast)
}

void Collectives::started(const Call& call, const Step& step) {
  prune();
  // A work holds its buffers. Those that nothing reads, such as a sender's, must not pile up.
  for (Flight& flight : flights_) {
    if (!flight.held || std::ranges::none_of(step.outputs, on_gpu)) continue;
    if (!work_of(flight.held).isCompleted()) break;
    flight.held.reset();
  }
  const auto work = holder_of(call.results, "Work");
  for (const Value& output : step.float_outputs()) {
    Flight flight{step.op, WeakTensor(output.tensor.getIntrusivePtr()), output.storage, step.serial,
                  is_functional(call.op) && call.op.short_name() != "wait_tensor"};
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
  if (!work_of(work).isCompleted()) return false;
  // Gloo's work is complete before its copy to the GPU is.
  if (flight.held) work_of(work).synchronize();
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
