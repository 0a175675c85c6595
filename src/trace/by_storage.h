#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <deque>
#include <memory>

#include "core/op.h"
#include "core/recycle.h"

namespace halfwatch::detail {

/// State for each storage, kept as long as the storage lives and without keeping it alive. `T` is
/// made from, and has as its member `weak`, a weak reference to the storage.
template <class T>
class ByStorage {
 public:
  /// The tensor must have a storage.
  const std::shared_ptr<T>& operator[](const at::Tensor& tensor) {
    const auto found = entries_.find(storage_of(tensor));
    return found != entries_.end() ? found->second : add(tensor);
  }

  /// For a storage that has no entry.
  [[gnu::hot, gnu::flatten, gnu::noinline]] const std::shared_ptr<T>& add(const at::Tensor& tensor) {
    std::shared_ptr<T> entry = take_dead_entry();
    young_.push_back(storage_of(tensor));
    if (entries_.size() >= sweep_at_) sweep();
    WeakStorage weak = tensor.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl();
    if (entry.use_count() == 1) {
      std::destroy_at(entry.get());
      std::construct_at(entry.get(), std::move(weak));
    } else {
      entry = make_recycled<T>(std::move(weak));
    }
    return entries_.emplace(storage_of(tensor), std::move(entry)).first->second;
  }

  [[nodiscard]] T* find(const at::Tensor& tensor) const {
    const auto found = entries_.find(storage_of(tensor));
    return found == entries_.end() ? nullptr : found->second.get();
  }

  void erase(const at::Tensor& tensor) { entries_.erase(storage_of(tensor)); }
  void clear() { entries_.clear(); }

  [[gnu::noinline]] void sweep() {
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      entry = entry->second->weak.expired() ? entries_.erase(entry) : std::next(entry);
    }
    sweep_at_ = std::max<size_t>(kLeastSweep, 2 * (entries_.size() + most_young));
  }

  /// How many storages may be young at once. More are while steps that wait keep them alive.
  size_t most_young = 4;

 private:
  /// Most storages die young, so a new one can usually take over the entry of a recent one.
  std::shared_ptr<T> take_dead_entry() {
    for (; young_.size() >= most_young; young_.pop_front()) {
      const auto elder = entries_.find(young_.front());
      if (elder == entries_.end() || !elder->second->weak.expired()) continue;
      std::shared_ptr<T> entry = std::move(elder->second);
      entries_.erase(elder);
      young_.pop_front();
      return entry;
    }
    return nullptr;
  }

  static constexpr size_t kLeastSweep = 64;

  ska::flat_hash_map<const c10::StorageImpl*, std::shared_ptr<T>> entries_{2 * kLeastSweep};
  std::deque<const c10::StorageImpl*> young_;
  size_t sweep_at_ = kLeastSweep;
};

}  // namespace halfwatch::detail
