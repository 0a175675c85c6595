#pragma once

#include <halfwatch/modules.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace halfwatch::cli {

struct ModelArguments {
  std::string path;
  std::vector<std::string> inputs;
  std::string dtype;  // empty to leave the model as it is
  std::string device = "cpu";
  std::string method = "forward";
  uint64_t seed = 0;
  bool may_be_package = false;
};

struct Model {
  Modules modules;
  /// Each call gets its own copy of the inputs, since a model may change them.
  std::function<std::vector<at::Tensor>()> call;
  std::optional<at::ScalarType> dtype;  // what it was converted to
};

/// Loads a TorchScript file or a package, and its inputs. Throws Error with one line on what is
/// wrong.
Model load_model(const ModelArguments& arguments);

/// The cause on one line, from a message that may come with a TorchScript traceback.
std::string cause_of(const std::exception& error);

}  // namespace halfwatch::cli
