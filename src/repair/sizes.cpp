// Inputs of other sizes than the given ones.

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <halfwatch/detail/verify.h>

#include <algorithm>

#include "scan/tensor.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {

at::Tensor resized(const at::Tensor& tensor, at::IntArrayRef shape, at::ScalarType narrow) {
  const NoHookGuard no_hook;
  if (tensor.numel() == 0) return tensor.new_zeros(shape);
  at::Tensor made = tensor.scalar_type() == at::kFloat ? tensor.to(narrow).to(at::kFloat) : tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    const int64_t size = tensor.size(dim);
    if (shape[dim] == size) continue;
    const at::Tensor places = at::arange(shape[dim], tensor.options().dtype(at::kLong));
    const bool counts = is_exact(made) && made.itemsize() >= 4 && size > 2 &&
                        (made.diff(1, dim) == 1).all().item<bool>();
    made = made.index_select(dim, places % size);
    if (counts) made.transpose(dim, -1).add_(places - places % size);
  }
  return made;
}

int64_t first_step(int64_t size) {
  constexpr int64_t kLong = 32;
  return size < kLong ? size : size >> (kSteps - 1);
}

Steps::Steps(const std::vector<Tensors>& calls, at::ScalarType narrow) {
  const auto elements = [](const Tensors& call) {
    int64_t all = 0;
    for (const at::Tensor& tensor : call) all += tensor.numel();
    return all;
  };
  if (calls.empty()) return;
  source = std::ranges::max_element(calls, {}, elements) - calls.begin();
  const Tensors& given = calls[source];
  std::vector<std::string> free;
  steps.resize(kSteps);
  for (size_t i = 0; i < given.size(); ++i) {
    std::vector<std::vector<int64_t>> shapes(kSteps, given[i].sizes().vec());
    for (int64_t dim = 0; dim < given[i].dim(); ++dim) {
      const bool differs = std::ranges::any_of(calls, [&](const Tensors& call) {
        return std::ranges::equal(call, given, {}, &at::Tensor::dim, &at::Tensor::dim) &&
               call[i].size(dim) != given[i].size(dim);
      });
      if (!differs) continue;
      free.push_back(fmt::format("shape[{}] of tensor {}", dim, i + 1));
      for (size_t step = 0; step < kSteps; ++step)
        shapes[step][dim] = first_step(given[i].size(dim)) << step;
    }
    for (size_t step = 0; step < kSteps; ++step)
      steps[step].push_back(resized(given[i], shapes[step], narrow));
  }
  sizes = fmt::format("{}", fmt::join(free, ", "));
  if (free.empty()) steps.clear();
}

std::string covered_by_inputs(size_t count) {
  return count == 1 ? "the given input" : fmt::format("the {} given inputs", count);
}

std::string covered_by_growth(const std::string& sizes) {
  return fmt::format("a larger {}, by keeping in fp32 what grows with it", sizes);
}

}  // namespace halfwatch::detail
