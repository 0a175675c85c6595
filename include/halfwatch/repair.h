#pragma once

#include <halfwatch/remedy.h>

#include <functional>
#include <string_view>
#include <vector>

namespace torch::jit {
struct Module;
}

namespace halfwatch {

/// The settings of repair().
struct RepairOptions {
  /// The relative L2 distance from the fp32 model that every output must be within.
  double tolerance = 0.01;
  /// A value with less headroom than this on the given inputs is taken not to fit.
  double margin_bits = 1;
  /// Gets one line for each pass over the inputs. The default prints it to a terminal's stderr.
  std::function<void(std::string_view)> progress{};
};

/// What repair() gives. Unpack it with `auto [fixed, plan]`.
template <class Program>
struct Repaired {
  Program program;  ///< The repaired copy.
  Plan plan;        ///< What stayed in fp32 and why, and how close the copy is.
};

/// A copy of an fp32 model whose `forward` takes, computes in and returns `dtype` (fp16 or bf16),
/// with casts around what must stay in fp32. It needs no halfwatch to run. `inputs` has the
/// arguments of several calls. Throws Error if the copy is not within the tolerance on them all.
///
///     auto [fixed, plan] = halfwatch::repair(model, {{first}, {second}});
HALFWATCH_API Repaired<torch::jit::Module> repair(
    const torch::jit::Module& model, const std::vector<std::vector<c10::IValue>>& inputs,
    c10::ScalarType dtype = c10::ScalarType::Half, const RepairOptions& options = {});

}  // namespace halfwatch
