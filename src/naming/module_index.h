#pragma once

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>
#include <halfwatch/modules.h>

#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/name.h"
#include "ops/op.h"

namespace halfwatch::detail {

/// What a Modules holds: the module tree, and the weights by storage.
class ModuleIndex {
 public:
  struct Weight {
    std::string name;  // "encoder.norm.weight"
    NamePtr module;
    int64_t offset;       // in the storage, which flattened weights share
    WeakStorage storage;  // keeps its address from being used again
  };

  explicit ModuleIndex(ModuleTree tree);

  static const std::shared_ptr<const ModuleIndex>& of(const Modules& modules) {
    return modules.index_;
  }

  [[nodiscard]] ModuleTree::Naming naming() const { return tree_.naming; }
  [[nodiscard]] const auto& modules() const { return tree_.modules; }
  [[nodiscard]] const auto& script_class() const { return tree_.script_class; }
  /// In the order of registration.
  [[nodiscard]] const std::vector<Weight>& weights() const {
    if (tree_.naming == ModuleTree::Naming::by_host) std::call_once(listed_, [&] { list(); });
    return weights_;
  }
  /// What watches have worked out about a TorchScript model's paths, for later ones to use.
  struct ScriptPaths {
    std::unordered_map<std::string, std::vector<NamePtr>> by_hierarchy;
    /// For each place in the source, the modules that it lies in or calls, as in ".layers.0.".
    using CallSites = std::map<std::pair<const void*, size_t>, std::set<std::string>>;
    std::optional<CallSites> call_sites;

    /// An instruction of the interpreter, as reached through one chain of calls.
    struct Instruction {
      std::weak_ptr<const void> code;  // whose address other code may get later
      uint64_t number = 0;             // 0 stands for no caller
      std::optional<NamePtr> name{};
    };
    using Key = std::tuple<uint64_t, const void*, size_t>;  // the caller's number, code and place
    ska::flat_hash_map<Key, Instruction, c10::hash<Key>> instructions;
    uint64_t numbered = 0;
  };
  mutable ScriptPaths script_paths;

  /// The weight that the tensor is a view of, or null.
  [[nodiscard]] const Weight* find(const at::Tensor& tensor) const {
    return storage_of(tensor) != nullptr ? find(storage_of(tensor), tensor.storage_offset())
                                         : nullptr;
  }
  [[nodiscard]] const Weight* find(const c10::StorageImpl* storage, int64_t offset) const;

 private:
  void list() const;

  // Python's weights are listed only if a finding needs their names.
  mutable ModuleTree tree_;
  mutable std::once_flag listed_;
  mutable std::vector<Weight> weights_;
  mutable ska::flat_hash_map<const c10::StorageImpl*, c10::SmallVector<size_t, 1>> by_storage_;
};

}  // namespace halfwatch::detail
