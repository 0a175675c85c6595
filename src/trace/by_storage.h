#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <deque>
#include <memory>

#include "core/recycle.h"
#include "ops/op.h"

namespace halfwatch::detail {

/// State for each storage, kept as long as the storage lives and without keeping it alive. `T` is
/// made from, and has as its member `weak`, a weak reference to the storage.
///
/// Most storages die within a few ops. Their entries lie in a few slots, where each new one takes
/// over a dead one's. Only the others get into the hash table.
template <class T>
class ByStorage {
 public:
  /// The tensor must have a storage. The reference lasts until the next entry is made.
  const std::shared_ptr<T>& operator[](const at::Tensor& tensor) {
    const std::shared_ptr<T>* const found = entry_of(storage_of(tensor));
    return found != nullptr ? *found : add(tensor);
  }

  /// For a storage that has no entry.
  [[gnu::flatten, gnu::noinline]] const std::shared_ptr<T>& add(const at::Tensor& tensor) {
    size_t slot = 0;
    while (slot < kSlots && keys_[slot] != nullptr && !slots_[slot]->weak.expired()) ++slot;
    if (slot == kSlots) slot = vacate();
    std::shared_ptr<T>& entry = slots_[slot];
    WeakStorage weak = tensor.unsafeGetTensorImpl()->unsafe_storage().getWeakStorageImpl();
    keys_[slot] = nullptr;
    if (entry.use_count() == 1) {
      std::destroy_at(entry.get());
      std::construct_at(entry.get(), std::move(weak));
    } else {
      renew(entry, std::move(weak));
    }
    keys_[slot] = storage_of(tensor);
    return entry;
  }

  [[nodiscard, gnu::always_inline]] T* find(const at::Tensor& tensor) const {
    const std::shared_ptr<T>* const found = entry_of(storage_of(tensor));
    return found != nullptr ? found->get() : nullptr;
  }

  void erase(const at::Tensor& tensor) {
    clear_slots([&](size_t slot) { return keys_[slot] == storage_of(tensor); });
    elders_.erase(storage_of(tensor));
  }

  void clear() {
    clear_slots([](size_t /*slot*/) { return true; });
    elders_.clear();
  }

  void sweep() {
    clear_slots([&](size_t slot) { return !slots_[slot] || slots_[slot]->weak.expired(); });
    sweep_elders();
  }

  /// How many storages may leave the slots and yet die soon. More do while steps that wait keep
  /// them alive.
  size_t most_young = 4;

 private:
  static constexpr size_t kSlots = 4;
  static constexpr size_t kLeastSweep = 64;

  [[gnu::always_inline]] const std::shared_ptr<T>* entry_of(c10::StorageImpl* key) const {
    if (!weakly_held(key)) return nullptr;
    for (size_t slot = 0; slot < kSlots; ++slot) {
      if (keys_[slot] == key) return &slots_[slot];
    }
    const auto found = elders_.find(key);
    return found != elders_.end() ? &found->second : nullptr;
  }

  [[gnu::noinline]] static void renew(std::shared_ptr<T>& entry, WeakStorage weak) {
    entry = make_recycled<T>(std::move(weak));
  }

  template <class Which>
  void clear_slots(const Which& which) {
    for (size_t slot = 0; slot < kSlots; ++slot) {
      if (!which(slot)) continue;
      keys_[slot] = nullptr;
      slots_[slot].reset();
    }
  }

  /// Moves a slot's entry into the table. The slot may be left with a dead entry from there.
  [[gnu::noinline]] size_t vacate() {
    const size_t slot = vacated_++ % kSlots;
    std::shared_ptr<T> dead = take_dead_elder();
    young_.push_back(keys_[slot]);
    if (elders_.size() >= sweep_at_) sweep_elders();
    elders_.emplace(std::exchange(keys_[slot], nullptr), std::move(slots_[slot]));
    slots_[slot] = std::move(dead);
    return slot;
  }

  std::shared_ptr<T> take_dead_elder() {
    for (; young_.size() >= most_young; young_.pop_front()) {
      const auto elder = elders_.find(young_.front());
      if (elder == elders_.end() || !elder->second->weak.expired()) continue;
      std::shared_ptr<T> entry = std::move(elder->second);
      elders_.erase(elder);
      young_.pop_front();
      return entry;
    }
    return nullptr;
  }

  void sweep_elders() {
    for (auto entry = elders_.begin(); entry != elders_.end();) {
      entry = entry->second->weak.expired() ? elders_.erase(entry) : std::next(entry);
    }
    sweep_at_ = std::max<size_t>(kLeastSweep, 2 * (elders_.size() + most_young));
  }

  std::array<const c10::StorageImpl*, kSlots> keys_{};
  std::array<std::shared_ptr<T>, kSlots> slots_;
  size_t vacated_ = 0;
  ska::flat_hash_map<const c10::StorageImpl*, std::shared_ptr<T>> elders_{2 * kLeastSweep};
  std::deque<const c10::StorageImpl*> young_;  // the latest keys in the table
  size_t sweep_at_ = kLeastSweep;
};

}  // namespace halfwatch::detail
