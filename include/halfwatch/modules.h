#pragma once

#include <ATen/core/Tensor.h>
#include <halfwatch/error.h>

#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace c10 {
struct ClassType;
}

namespace halfwatch {

namespace detail {

class ModuleIndex;

struct ModuleTree {
  enum class Naming : uint8_t { by_parameters, by_torchscript, by_host };
  using Tensors = std::vector<std::pair<std::string, at::Tensor>>;

  Naming naming = Naming::by_parameters;
  std::vector<std::pair<std::string, std::string>> modules;  // path and TorchScript class name
  std::function<Tensors()> tensors;
  std::shared_ptr<c10::ClassType> script_class;
};

}  // namespace detail

/// The module paths and weights of a torch::nn or TorchScript model, which it does not keep alive.
/// A model converts to it. Make one ahead of time to share among many watches and threads, and make
/// it again after moving the model to another dtype or device.
class HALFWATCH_API Modules {
 public:
  /// No model: ops have no module paths.
  Modules() = default;
  /// For halfwatch's own use.
  explicit Modules(detail::ModuleTree tree);

  /// From a `torch::nn::Module` or a `torch::jit::Module`.
  template <class Model>
    requires requires(const Model& model) { model.named_parameters(); }
  Modules(const Model& model) : Modules(tree_of(model)) {}  // NOLINT(*-explicit-constructor)

  /// From a module holder or a pointer to a module. Throws Error if it is null.
  template <class Holder>
    requires requires(const Holder& holder) { holder->named_parameters(); }
  Modules(const Holder& holder) : Modules(model_in(holder)) {}  // NOLINT(*-explicit-constructor)

 private:
  friend class detail::ModuleIndex;

  template <class Holder>
  static const auto& model_in(const Holder& holder) {
    if constexpr (std::is_constructible_v<bool, const Holder&>) {
      if (!holder) throw Error("the model is null");
    }
    return *holder;
  }

  // A template, so that this header needs neither torch::nn nor torch::jit.
  template <class Model>
  static detail::ModuleTree tree_of(const Model& model) {
    detail::ModuleTree tree;
    detail::ModuleTree::Tensors tensors;
    if constexpr (requires { model.named_attributes(); }) {
      tree.naming = detail::ModuleTree::Naming::by_torchscript;
      tree.script_class = model.type();
      for (const auto& module : model.named_modules()) {
        const auto& type = module.value.type()->name();
        tree.modules.emplace_back(module.name, type ? type->name() : "");
      }
      for (const auto& item : model.named_parameters()) tensors.emplace_back(item.name, item.value);
      for (const auto& item : model.named_buffers()) tensors.emplace_back(item.name, item.value);
    } else {
      for (const auto& item : model.named_parameters()) tensors.emplace_back(item.pair());
      for (const auto& item : model.named_buffers()) tensors.emplace_back(item.pair());
    }
    tree.tensors = [tensors = std::move(tensors)] { return tensors; };
    return tree;
  }

  std::shared_ptr<const detail::ModuleIndex> index_;
};

}  // namespace halfwatch
