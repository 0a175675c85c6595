#include "remedy/footprint.h"

#include <algorithm>
#include <set>

#include "scan/tensor.h"

namespace halfwatch::detail {

void Footprint::add(const Step& step) {
  for (const c10::IValue& arg : step.args) {
    for_each_tensor(arg, [&](const at::Tensor& tensor) {
      if (!tensor.is_floating_point() || is_wrapped_number(tensor)) return;
      pure_ &= is_plain(tensor);
      if (!pure_ || made_.find(tensor) != nullptr) return;
      // Making a view is no step, so a weight may show only as the base of its transpose.
      for (const at::Tensor& one : {tensor, base_of(tensor)}) {
        if (!one.defined()) continue;
        read_.try_emplace(one.unsafeGetTensorImpl(), WeakTensor(one.getIntrusivePtr()),
                          tensor.storage().getWeakStorageImpl());
      }
    });
  }
  pure_ &= step.op->repeatable(step.args) || step.op->is(kAllocates | kMetadata);
  for (const Value& output : step.outputs) {
    if (!pure_ || made_.find(output.tensor) != nullptr) continue;
    pure_ &= !step.op->is(kMutates);
    if (left_.size() == left_.capacity()) std::erase_if(left_, std::mem_fn(&WeakStorage::expired));
    left_.push_back(made_[output.tensor]->weak);
  }
}

bool Footprint::repeatable() const {
  // What no tensor is left for cannot be converted, such as memory that from_blob wrapped.
  std::set<const c10::StorageImpl*> held;
  for (const at::Tensor& tensor : read()) held.insert(storage_of(tensor));
  return pure_ && std::ranges::all_of(left_, &WeakStorage::expired) &&
         std::ranges::all_of(read_, [&](const auto& item) {
           return held.contains(item.second.second.lock().get());
         });
}

std::vector<at::Tensor> Footprint::read() const {
  std::vector<at::Tensor> tensors;
  for (const auto& [address, weak] : read_) {
    if (auto alive = weak.first.lock()) tensors.emplace_back(std::move(alive));
  }
  return tensors;
}

}  // namespace halfwatch::detail
