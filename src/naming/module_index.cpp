#include "naming/module_index.h"

#include "ops/op.h"

namespace halfwatch {

Modules::Modules(detail::ModuleTree tree)
    : index_(std::make_shared<const detail::ModuleIndex>(std::move(tree))) {}

namespace detail {

ModuleIndex::ModuleIndex(ModuleTree tree) : tree_(std::move(tree)) {
  if (tree_.naming != ModuleTree::Naming::by_host) list();
}

void ModuleIndex::list() const {
  for (auto& [name, tensor] : std::exchange(tree_.tensors, nullptr)()) {
    if (!tensor.defined() || storage_of(tensor) == nullptr) continue;
    const std::string_view owner = parent_of(name);
    NamePtr module = !weights_.empty() && weights_.back().module->text == owner
                         ? weights_.back().module
                         : std::make_shared<Name>(Name{.text = std::string(owner)});
    by_storage_[storage_of(tensor)].push_back(weights_.size());
    weights_.push_back({std::move(name), std::move(module), tensor.storage_offset(),
                        tensor.storage().getWeakStorageImpl()});
  }
}

const ModuleIndex::Weight* ModuleIndex::find(const c10::StorageImpl* storage,
                                             int64_t offset) const {
  const std::vector<Weight>& all = weights();
  const auto found = by_storage_.find(storage);
  if (found == by_storage_.end()) return nullptr;
  const Weight* best = nullptr;
  for (const size_t i : found->second) {
    const bool closer = best == nullptr || all[i].offset > best->offset;
    if (closer && all[i].offset <= offset) best = &all[i];
  }
  return best;
}

}  // namespace detail
}  // namespace halfwatch
