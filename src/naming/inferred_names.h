#pragma once

#include <vector>

#include "naming/call.h"
#include "naming/module_index.h"

namespace halfwatch::detail {

/// torch::nn has no forward hooks, so an op is named after the weight that it reads. The ops
/// between two weights wait for the second: those that normalise what that weight then scales
/// belong to its module, and the rest to the two modules' nearest common ancestor.
class InferredNames {
 public:
  /// For an op that has run; `results` may be empty.
  NamePtr name(const ModuleIndex& index, const Call& call, Arguments results);
  /// Names the ops that are still waiting.
  void settle();

 private:
  /// A tensor: the position of the waiting op that made it, or else its storage's negated address.
  using Source = intptr_t;
  using Sources = c10::SmallVector<Source, 3>;
  struct Waiting {
    NamePtr name;
    const Op* op;
    const c10::StorageImpl* output;
    Sources inputs{};
  };

  [[nodiscard]] Source source_of(const at::Tensor& tensor) const;
  void claim_norm(Source scaled, const std::string& module);
  void settle_as(std::string_view module);

  std::vector<Waiting> waiting_;
  NamePtr last_ = std::make_shared<Name>();
};

}  // namespace halfwatch::detail
