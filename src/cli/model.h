#pragma once

#include <halfwatch/modules.h>
#include <torch/csrc/jit/api/module.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cli/conversion.h"

namespace halfwatch::cli {

struct ModelArguments {
  std::string path;
  std::vector<std::string> inputs;
  std::string dtype;  // empty to leave the model as it is
  std::string device = "cpu";
  std::string method = "forward";
  uint64_t seed = 0;
  bool may_be_package = false;
  TracedCasts casts = TracedCasts::narrow;
};

struct Model {
  Modules modules{};
  /// Each call gets its own copy of the inputs, since a model may change them.
  std::function<std::vector<at::Tensor>()> call;
  std::optional<at::ScalarType> dtype{};  // what it was converted to
  bool guessed = false;                   // the conversion did, at a traced cast
};

struct Script {
  torch::jit::Module module;
  c10::ArrayRef<c10::Argument> parameters;  // of its method
  at::Device device;
};

/// A TorchScript file as it is, in eval mode. Seeds the generator for made-up inputs.
Script load_script(const ModelArguments& arguments);

/// Loads a TorchScript file or a package, and its inputs. Throws Error with one line on what is
/// wrong.
Model load_model(const ModelArguments& arguments);

}  // namespace halfwatch::cli
