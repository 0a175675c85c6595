#pragma once

#include "scan/tensor.h"
#include "verdict/by_storage.h"
#include "verdict/replay.h"

namespace halfwatch::detail {

struct Shadowed {
  explicit Shadowed(WeakStorage weak) : weak(std::move(weak)) {}

  WeakStorage weak;
  std::optional<Shadow> shadow;
};

/// Other values for the tensors that have them, for as long as those live. `T` is a Shadowed.
template <class T = Shadowed>
class Shadows : public ByStorage<T> {
 public:
  /// The tensor's shadow, or else the tensor.
  [[nodiscard]] at::Tensor values(const at::Tensor& tensor) const {
    const T* entry = this->find(tensor);
    at::Tensor view =
        entry != nullptr && entry->shadow ? entry->shadow->view(tensor) : at::Tensor();
    return view.defined() ? view : tensor;
  }

  T& write(const at::Tensor& tensor, const at::Tensor& values) {
    this->sweep();  // shadows are large, so the dead ones go at once
    T& entry = *(*this)[tensor];
    const at::Tensor view = entry.shadow ? entry.shadow->view(tensor) : at::Tensor();
    if (view.defined()) {
      view.copy_(values);
    } else {
      entry.shadow.emplace(tensor, values);
    }
    return entry;
  }

  /// For a tensor that was written with no shadow to go with it.
  void follow(const at::Tensor& tensor) {
    T* entry = this->find(tensor);
    if (entry == nullptr || !entry->shadow) return;
    const at::Tensor view = is_plain(tensor) ? entry->shadow->view(tensor) : at::Tensor();
    if (view.defined()) {
      view.copy_(tensor);
    } else {
      entry->shadow.reset();
    }
  }
};

/// How far `got` is from `want`. Equal infinities and NaN in both count as no distance.
struct Distance {
  double squares = 0;  // of the differences
  double want_squares = 0;
  double largest = 0;  // difference
  double want_largest = 0;

  void add(const at::Tensor& got, const at::Tensor& want);
  [[nodiscard]] double relative() const {
    return squares == 0 ? 0 : std::sqrt(squares / want_squares);
  }
  [[nodiscard]] double relative_largest() const {
    return largest == 0 ? 0 : largest / want_largest;
  }
};

}  // namespace halfwatch::detail
