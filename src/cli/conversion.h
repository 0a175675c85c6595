#pragma once

// --dtype for TorchScript.

#include <torch/csrc/jit/api/module.h>

#include <string>
#include <utility>
#include <vector>

namespace halfwatch::cli {

/// A trace writes fp32 for `x.float()` and for `x.to(y.dtype)` alike.
enum class TracedCasts : uint8_t {
  narrow,  // each is to the model's dtype
  paired,  // one of a narrow tensor is to fp32, and one of an fp32 tensor is the cast back
};

/// Tensors that were converted, each with its values from before.
using Originals = std::vector<std::pair<at::Tensor, at::Tensor>>;

/// Converts all floating-point tensors in `value`. Returns those that lost small values.
Originals convert_tensors(const c10::IValue& value, at::ScalarType dtype);

struct Converted {
  Originals lossy;
  bool guessed = false;  // at a traced cast
};

/// Module::to would convert integer buffers, and miss containers, constants and traced dtypes.
Converted convert_module(const torch::jit::Module& module, at::ScalarType dtype, TracedCasts casts);

}  // namespace halfwatch::cli
