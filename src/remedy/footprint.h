#pragma once

#include <map>

#include "trace/by_storage.h"
#include "trace/step.h"

namespace halfwatch::detail {

/// What a call has touched, which says whether it can be made again with other values.
class Footprint {
 public:
  void add(const Step& step);

  /// Once the call's results are gone: whether it changed and left behind nothing, drew no numbers,
  /// and made no input of its own.
  [[nodiscard]] bool repeatable() const;
  /// The floating-point tensors from before the call that it read.
  [[nodiscard]] std::vector<at::Tensor> read() const;

 private:
  struct Made {
    explicit Made(WeakStorage weak) : weak(std::move(weak)) {}
    WeakStorage weak;
  };

  std::map<const void*, std::pair<WeakTensor, WeakStorage>> read_;
  ByStorage<Made> made_;
  std::vector<WeakStorage> left_;  // all of those that are alive
  bool pure_ = true;
};

}  // namespace halfwatch::detail
