#include "naming/script_names.h"

#include <torch/csrc/jit/api/function_impl.h>

#include <algorithm>

#include "core/fork_safe.h"
#include "naming/script_stack.h"
#include "torch_private/script_frames.h"

namespace halfwatch::detail {
namespace {

using CallSites = ModuleIndex::ScriptPaths::CallSites;
using Paths = std::vector<std::string>;

/// The nearest modules below `parents` with this instance name and class; either may be empty.
Paths nearest(const ModuleIndex& index, const Paths& parents, std::string_view instance,
              std::string_view type) {
  Paths found;
  ptrdiff_t least = std::numeric_limits<ptrdiff_t>::max();
  for (const auto& [path, its_type] : index.modules()) {
    if ((!type.empty() && its_type != type) || !path.ends_with(instance)) continue;
    if (!instance.empty() && path.size() - (path.rfind('.') + 1) != instance.size()) continue;
    for (const std::string& parent : parents) {
      if (path == parent || !within(path, parent)) continue;
      const ptrdiff_t depth = std::ranges::count(std::string_view(path).substr(parent.size()), '.');
      if (depth < least) found.clear();
      if (depth <= least) found.push_back(path);
      least = std::min(least, depth);
    }
  }
  return found;
}

/// Each level reads "instance(Class)::method", or has no class for a free function.
Paths resolve(const ModuleIndex& index, const std::vector<std::string>& hierarchy) {
  Paths paths = {""};
  for (const std::string_view level : hierarchy) {
    const size_t open = level.rfind('(');
    const size_t close = level.rfind(')');
    if (open == std::string_view::npos || close == std::string_view::npos) continue;
    std::string_view instance = level.substr(0, open);
    const std::string_view type = level.substr(open + 1, close - open - 1);
    const bool root = instance == "TOP" && (type.empty() || type == index.modules().at(0).second);
    if (root || instance == "SELF") continue;
    if (instance == "TOP" || instance == "INSTANCE_NAME_UNKNOWN") instance = {};
    Paths next = nearest(index, paths, instance, type);
    if (next.empty() && !instance.empty()) next = nearest(index, paths, instance, {});
    if (next.empty() && !instance.empty()) {  // freezing removes the submodules
      next = {paths[0] + (paths[0].empty() ? "" : ".") + std::string(instance)};
    }
    if (!next.empty()) paths = std::move(next);
  }
  return paths;
}

namespace jit = torch::jit;

auto place_of(const jit::SourceRange& range) {
  return std::pair<const void*, size_t>(range.source().get(), range.start());
}

/// Notes at each node the module that it lies in, and the one that it calls.
void add_places(jit::Block* block, const std::string& module, CallSites& sites) {
  for (jit::Node* node : block->nodes()) {
    for (jit::Block* inner : node->blocks()) add_places(inner, module, sites);
    if (!node->sourceRange().source()) continue;
    std::string called = ".";
    if (node->kind() == jit::prim::CallMethod) {
      for (jit::Node* from = node->input(0)->node(); from->kind() == jit::prim::GetAttr;
           from = from->input(0)->node()) {
        called.insert(0, "." + from->s(jit::attr::name));
      }
    }
    sites[place_of(node->sourceRange())].insert(module + called);
  }
}

void add_places(const c10::ClassType& type, const std::string& module, CallSites& sites) {
  const auto code = type.compilation_unit();  // owns the methods, and goes with the model
  if (!code) return;
  for (jit::Function* method : type.methods()) {
    if (const auto* function = jit::tryToGraphFunction(*method))
      add_places(function->graph()->block(), module, sites);
  }
  for (size_t i = 0; i < type.numAttributes(); ++i) {
    const c10::TypePtr& attribute = type.getAttribute(i);
    if (attribute->is_module())
      add_places(attribute->expectRef<c10::ClassType>(), module + "." + type.getAttributeName(i),
                 sites);
  }
}

/// Two containers may hold elements of the same name and class. The calls on the stack tell which.
const NamePtr& by_call_site(const ModuleIndex& index, const std::vector<NamePtr>& candidates) {
  std::optional<CallSites>& sites = index.script_paths.call_sites;
  if (!sites) add_places(*index.script_class(), "", sites.emplace());
  const std::vector<jit::StackEntry> stack = script_stack();
  return *std::ranges::max_element(candidates, {}, [&](const NamePtr& candidate) {
    const std::string path = "." + text_of(candidate) + ".";
    return std::ranges::count_if(stack, [&](const jit::StackEntry& call) {
      const auto site = sites->find(place_of(call.range));
      return site != sites->end() &&
             std::ranges::any_of(site->second,
                                 [&](const std::string& part) { return path.starts_with(part); });
    });
  });
}

/// Absent if LibTorch's hierarchy cannot be read.
[[gnu::noinline]] std::optional<NamePtr> by_hierarchy(const ModuleIndex& index) {
  const std::vector<std::string> hierarchy = script_hierarchy();
  if (hierarchy.empty()) return std::nullopt;
  std::string key;
  for (const std::string& level : hierarchy) key += level;
  std::vector<NamePtr>& candidates = index.script_paths.by_hierarchy[std::move(key)];
  if (candidates.empty()) {
    for (std::string& path : resolve(index, hierarchy)) {
      candidates.push_back(path.empty() ? nullptr
                                        : std::make_shared<Name>(Name{.text = std::move(path)}));
    }
  }
  return candidates.size() == 1 ? candidates[0] : by_call_site(index, candidates);
}

}  // namespace

NamePtr script_name(const ModuleIndex& index) {
  constexpr size_t kMostInstructions = size_t{1} << 18;
  ModuleIndex::ScriptPaths& paths = index.script_paths;
  const auto frames = script_frames();
  const std::scoped_lock lock(fork_safe_mutex<ModuleIndex::ScriptPaths>());
  if (paths.instructions.size() > kMostInstructions) paths.instructions.clear();
  ModuleIndex::ScriptPaths::Instruction* at = nullptr;
  for (const auto& frame : frames) {
    at = &paths.instructions[{at != nullptr ? at->number : 0, frame.function.get(), frame.pc}];
    if (at->code.owner_before(frame.function) || frame.function.owner_before(at->code))
      *at = {frame.function, ++paths.numbered};
  }
  if (at == nullptr) return by_hierarchy(index).value_or(nullptr);
  if (!at->name) at->name = by_hierarchy(index);
  return at->name.value_or(nullptr);
}

}  // namespace halfwatch::detail
