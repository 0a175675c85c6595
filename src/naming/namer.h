#pragma once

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
    if (!index_) return call.frame.scope;
    if (index_->naming() == ModuleTree::Naming::by_torchscript) {
      NamePtr path = script_name(*index_);
      return path ? path : call.frame.scope;
    }
    if (index_->naming() == ModuleTree::Naming::by_parameters) {
      NamePtr guess = inferred_.name(*index_, call, results);
      if (!call.frame.scope) return guess;
    }
    return call.frame.scope;
  }

  /// For an op whose name is not needed, but on which later names may depend.
  void skip(const Call& call) {
    if (index_ && index_->naming() == ModuleTree::Naming::by_parameters) {
      inferred_.name(*index_, call, {});
    }
  }

  void settle() { inferred_.settle(); }

 private:
  std::shared_ptr<const ModuleIndex> index_;
  InferredNames inferred_;
};

}  // namespace halfwatch::detail
