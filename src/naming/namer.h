#pragma once

#include "naming/forward_names.h"
#include "naming/frame.h"
#include "naming/inferred_names.h"
#include "naming/script_names.h"

namespace halfwatch::detail {

/// Gives each op its scope, from the thread's frame and the model. Not thread-safe.
class Namer {
 public:
  void set_model(const Modules& model) {
    inferred_.settle();
    inferred_ = {};
    index_ = ModuleIndex::of(model);
  }

  [[nodiscard]] const ModuleIndex* model() const { return index_.get(); }

  NamePtr name(const Call& call, Arguments results) {
    const NamePtr& scope = call.frame.scope;
    if (call.frame.compiled) return scope;
    const bool scripted = index_ && index_->naming() == ModuleTree::Naming::by_torchscript;
    NamePtr name = scripted ? script_name(*index_) : nullptr;
    if (!name) {
      // Checkpointing calls modules again inside the backward pass, and those name their own ops.
      const NamePtr* forward = module_of(scope) ? nullptr : forward_.find(scripted);
      if (forward != nullptr) {
        inferred_.settle();
        name = within_scope(scope, module_of(*forward));
      } else {
        name = infers() ? within_scope(scope, inferred_.name(*index_, call, results)) : scope;
      }
    }
    forward_.add(name);
    return name;
  }

  /// For an op whose name is not needed, but on which later names may depend.
  void skip(const Call& call) {
    if (infers() || c10::GradMode::is_enabled()) name(call, {});
  }

  void settle() { inferred_.settle(); }

 private:
  [[nodiscard]] bool infers() const {
    return index_ && index_->naming() == ModuleTree::Naming::by_parameters;
  }

  static NamePtr within_scope(const NamePtr& scope, NamePtr module) {
    if (!scope) return module;
    return std::make_shared<Name>(
        Name{.text = scope->text, .is_scope = true, .module = std::move(module)});
  }

  std::shared_ptr<const ModuleIndex> index_;
  InferredNames inferred_;
  ForwardNames forward_;
};

}  // namespace halfwatch::detail
