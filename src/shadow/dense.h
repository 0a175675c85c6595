#pragma once

// Other values for whole storages, on their own device: what plans, compare and forecast carry
// from op to op. Everything here needs a NoHookGuard around it.

#include <optional>

#include "trace/by_storage.h"

namespace halfwatch::detail {

/// Other values for the elements of one storage, in another dtype. Like a patch, each is trusted
/// only while its element still holds what it held when the value was given. That one rule covers
/// other threads, collectives and writes through a raw pointer.
class Shadow {
 public:
  /// A copy of the storage behind `tensor`, with `values` in place of the viewed elements.
  Shadow(const at::Tensor& tensor, const at::Tensor& values);

  /// False if the tensor reads the storage as another dtype, or the storage has grown.
  [[nodiscard]] bool fits(const at::Tensor& tensor) const;
  /// A view of the shadow, with no test of what the tensor holds now.
  [[nodiscard]] at::Tensor view(const at::Tensor& tensor) const;
  /// The same view, once the elements that have changed have been taken from the tensor.
  at::Tensor values(const at::Tensor& tensor);
  void write(const at::Tensor& tensor, const at::Tensor& values);

 private:
  at::Tensor flat_;
  at::Tensor held_;
};

struct Shadowed {
  explicit Shadowed(WeakStorage weak) : weak(std::move(weak)) {}

  WeakStorage weak;
  std::optional<Shadow> shadow;
};

/// Shadows for the tensors that have them, for as long as those live. `T` is a Shadowed.
template <class T = Shadowed>
class Shadows : public ByStorage<T> {
 public:
  [[nodiscard]] bool has(const at::Tensor& tensor) const {
    const T* entry = this->find(tensor);
    return entry != nullptr && entry->shadow && entry->shadow->fits(tensor);
  }

  /// The tensor's shadow, or else the tensor.
  at::Tensor values(const at::Tensor& tensor) {
    return has(tensor) ? this->find(tensor)->shadow->values(tensor) : tensor;
  }

  T& write(const at::Tensor& tensor, const at::Tensor& values) {
    this->sweep();  // shadows are large, so the dead ones go at once
    T& entry = *(*this)[tensor];
    if (has(tensor)) {
      entry.shadow->write(tensor, values);
    } else {
      entry.shadow.emplace(tensor, values);
    }
    return entry;
  }

  /// For a tensor that was written with no shadow to go with it. The same value may be a new one.
  void follow(const at::Tensor& tensor) {
    if (has(tensor)) return this->find(tensor)->shadow->write(tensor, tensor);
    forget(tensor);
  }

  void forget(const at::Tensor& tensor) {
    if (T* entry = this->find(tensor)) entry->shadow.reset();
  }
};

}  // namespace halfwatch::detail
