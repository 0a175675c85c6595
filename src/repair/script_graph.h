#pragma once

// Reads a TorchScript method into a Graph.

#include <halfwatch/detail/program.h>
#include <torch/csrc/jit/api/module.h>

#include <unordered_map>

#include "ops/op.h"

namespace halfwatch::detail {

/// The method with its calls inlined and its constant branches folded. Each node knows its module
/// and its line.
std::shared_ptr<torch::jit::Graph> flattened(const torch::jit::Module& module,
                                             const torch::jit::Function& method);

/// A copy of flattened code, to be changed. Each copy gives the same Graph.
struct ScriptGraph {
  ScriptGraph(const torch::jit::Module& module, const std::shared_ptr<torch::jit::Graph>& flat);

  /// Where a node of the Graph is in the code.
  struct Place {
    torch::jit::Node* node;
    std::vector<size_t> inputs{};  // for each argument
    std::vector<torch::jit::Value*> results{};
  };

  std::shared_ptr<torch::jit::Graph> code;
  Graph graph;
  std::vector<Place> places;
  std::unordered_map<torch::jit::Value*, size_t> ids;
  std::map<size_t, c10::IValue> weights;  // attributes and constants, by value
  bool calls_modules = false;             // whose own code then reads weights
};

}  // namespace halfwatch::detail
