#pragma once

#include <halfwatch/watch.h>

#include <string>
#include <vector>

namespace halfwatch {

namespace detail {
HALFWATCH_API Watched<Tensors> run_package(const Computation& fn, const Tensors& inputs,
                                           Options options, bool probed);

template <class Loader>
bool has_probes(Loader& loader) {
  if constexpr (requires { loader.get_metadata(); }) {
    return loader.get_metadata().contains("halfwatch_probes");
  } else {
    return false;
  }
}
}  // namespace detail

/// Runs a torch::inductor::AOTIModelPackageLoader. A package with probes is watched as by run().
/// Of any other, only the inputs and outputs are checked, and the inside is listed as unobserved.
template <class Loader>
Watched<std::vector<at::Tensor>> run_package(Loader& loader, const std::vector<at::Tensor>& inputs,
                                             Options options = {}) {
  return detail::run_package([&] { return loader.run(inputs); }, inputs, std::move(options),
                             detail::has_probes(loader));
}

}  // namespace halfwatch
