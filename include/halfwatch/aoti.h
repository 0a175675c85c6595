#pragma once

#include <halfwatch/watch.h>

#include <string>
#include <vector>

namespace halfwatch {

namespace detail {
HALFWATCH_API Watched<Tensors> run_package(const Computation& fn, const Tensors& inputs,
                                           Options options);
}

/// Runs a torch::inductor::AOTIModelPackageLoader. Its kernels bypass the dispatcher, so only its
/// inputs and outputs are checked, and the report lists the inside as unobserved.
template <class Loader>
Watched<std::vector<at::Tensor>> run_package(Loader& loader, const std::vector<at::Tensor>& inputs,
                                             Options options = {}) {
  return detail::run_package([&] { return loader.run(inputs); }, inputs, std::move(options));
}

}  // namespace halfwatch
