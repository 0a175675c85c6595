#include "watch/holders.h"

#include "naming/frame.h"
#include "scan/tensor.h"
#include "torch_private/autograd.h"

namespace halfwatch::detail {
namespace {

/// Null if it holds no suspect, and no step that waits can put one there.
Storage* worth_noting(Pipeline& watch, const at::Tensor& tensor) {
  Storage* storage = is_plain(tensor) ? watch.storages.find(tensor) : nullptr;
  if (storage == nullptr) return nullptr;
  const bool unjudged = !watch.backlog.empty() && storage->last_write >= 0;
  return storage->tainted() || unjudged ? storage : nullptr;
}

void note(Storage& storage, const at::Tensor& tensor) {
  constexpr size_t kLatest = 4;  // one that is met again later is noted twice
  auto& tensors = storage.tensors;
  const WeakTensor weak(tensor.getIntrusivePtr());
  if (std::ranges::count(tensors | std::views::reverse | std::views::take(kLatest), weak) > 0)
    return;
  if (tensors.size() == tensors.capacity() && tensors.size() > kLatest) {
    std::sort(tensors.begin(), tensors.end());
    tensors.erase(std::unique(tensors.begin(), tensors.end()), tensors.end());
    tensors.erase(std::ranges::remove_if(tensors, &WeakTensor::expired).begin(), tensors.end());
    if (2 * tensors.size() > tensors.capacity()) tensors.reserve(2 * tensors.capacity());
  }
  tensors.push_back(weak);
}

bool kept_by_the_watch(const Storage& storage) {
  return std::ranges::any_of(storage.keepers, [&](const std::weak_ptr<Step>& keeper) {
    const StepPtr step = keeper.lock();
    return step && std::ranges::any_of(step->inputs, [&](const Value& input) {
             return input.storage.get() == &storage && input.held;
           });
  });
}

std::vector<at::Tensor> held_by_the_program(const Storage& storage, bool only_watch) {
  ska::flat_hash_map<const c10::TensorImpl*, int64_t> views;  // that each is the base of
  std::vector<at::Tensor> alive;
  for (const WeakTensor& weak : storage.tensors) {
    at::Tensor tensor(weak.lock());
    // It may have been given other memory since.
    if (tensor.defined() && storage_of(tensor) == identity_of(storage.weak) &&
        views.emplace(tensor.unsafeGetTensorImpl(), 0).second)
      alive.push_back(std::move(tensor));
  }
  // A compiled model's views and Python's `.data` are made without the dispatcher.
  const bool may_be_held = storage.compiled || (only_watch && !storage.differentiated);
  if (alive.empty() && may_be_held && !storage.in_graph && !kept_by_the_watch(storage)) {
    if (at::Tensor all = contents(storage); all.defined()) return {std::move(all)};
  }
  for (const at::Tensor& tensor : alive) ++views[base_of(tensor).unsafeGetTensorImpl()];
  std::erase_if(alive, [&](const at::Tensor& tensor) {
    const References references = references_to(tensor);
    return !references.from_python &&
           (storage.in_graph || references.from_cpp <= views[tensor.unsafeGetTensorImpl()]);
  });
  const auto whole = std::ranges::find_if(alive, covers_storage);
  return whole != alive.end() ? std::vector{*whole} : alive;
}

}  // namespace

void note_tensors(Pipeline& watch, const Call& call) {
  const bool in_function = in_autograd_function();
  bool saves = in_function;
  for_each_output(call.op, call.args, call.results, [&](const at::Tensor& tensor, size_t) {
    saves |= tensor.requires_grad() && !call.op.is(kSavesNoOperand);
    Storage* storage = worth_noting(watch, tensor);
    if (storage == nullptr) return;
    note(*storage, tensor);
    if (const at::Tensor base = base_of(tensor); base.defined()) note(*storage, base);
    storage->in_graph |= in_function;
    storage->differentiated |= tensor.requires_grad();
    storage->worked_on_in_place = storage->made_at < 0 && call.op.is(kPointwise) &&
                                  call.op.parameters[0].written && call.op.parameters[0].read &&
                                  covers_storage(tensor);
    storage->compiled = call.frame.compiled != nullptr;
  });
  for_each_input(call.op, call.args, [&](const at::Tensor& tensor, size_t) {
    Storage* storage = worth_noting(watch, tensor);
    if (storage == nullptr) return;
    note(*storage, tensor);
    storage->in_graph |= saves;
  });
}

void note_view(Pipeline& watch, const at::Tensor& operand, const at::Tensor& view) {
  Storage* storage = worth_noting(watch, view);
  if (storage == nullptr) return;
  note(*storage, operand);
  note(*storage, view);
}

void forget_tensor(Pipeline& watch, const at::Tensor& tensor) {
  Storage* storage = watch.storages.find(tensor);
  if (storage == nullptr) return;
  auto& tensors = storage->tensors;
  tensors.erase(std::remove(tensors.begin(), tensors.end(), WeakTensor(tensor.getIntrusivePtr())),
                tensors.end());
}

std::vector<at::Tensor> outliving_suspects(Pipeline& watch, bool only_watch) {
  const TaintTable& taints = watch.analyzer.taints();
  std::vector<at::Tensor> found;
  for (const Storage* storage : taints.tainted_storages()) {
    if (storage->seen_as_result > storage->last_write || storage->worked_on_in_place) continue;
    const bool doubtful = taints.may_be_wrong(*storage);
    // What is lost in a whole tensor may be all that a part of it holds.
    for (at::Tensor& tensor : held_by_the_program(*storage, only_watch)) {
      if (doubtful || !covers_storage(tensor)) found.push_back(std::move(tensor));
    }
  }
  return found;
}

}  // namespace halfwatch::detail
