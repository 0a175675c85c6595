#pragma once

#include <halfwatch/watch.h>

#include <map>
#include <string>
#include <vector>

namespace halfwatch::detail {

/// For tests: what the ops' models claim of each output of each op that `fn` runs, as the members
/// of a Range by name. The elements of `off` up to `small` in size count as off by up to `error`.
HALFWATCH_API std::vector<std::map<std::string, double>> claims(const Computation& fn,
                                                                const at::Tensor& off, double error,
                                                                double small);

}  // namespace halfwatch::detail
