// A library that runs ops as it is loaded, and has an overflow of its own to offer.

#include <ATen/core/Tensor.h>
#include <ATen/ops/full.h>

namespace {

const bool warmed_up = [] {  // NOLINT(*-throwing-static-initialization)
  for (int i = 0; i < 2000; ++i) at::full({4}, 1.0).add_(1);
  return true;
}();

}  // namespace

extern "C" __attribute__((visibility("default"))) float overflow(int* line) {
  const at::Tensor x = at::full({4}, 300, at::kHalf);
  const at::Tensor squares = (*line = __LINE__, x.pow(2));
  return warmed_up ? squares[0].item<float>() : 0;
}
