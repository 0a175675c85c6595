// TorchScript's fused kernels bypass the dispatcher. This pass gives each of them a branch that,
// only while watched, also runs the ops it was made from. Those ops' outputs then take the fused
// kernel's values, so the watch sees every op and the program gets the bits it always gets.

#include <halfwatch/detail/host.h>
#include <torch/csrc/jit/ir/ir.h>
#include <torch/csrc/jit/passes/pass_manager.h>
#include <torch/csrc/jit/runtime/custom_operator.h>

#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

namespace jit = torch::jit;

void adopt(jit::Stack& stack) {
  const at::Tensor fused = jit::pop(stack).toTensor();
  const at::Tensor seen = jit::pop(stack).toTensor();
  const bool interchangeable = seen.scalar_type() == fused.scalar_type() &&
                               seen.sizes() == fused.sizes() && seen.strides() == fused.strides() &&
                               seen.use_count() == 1 && seen.storage().use_count() == 1;
  if (interchangeable) {
    const NoHookGuard no_hook;
    seen.copy_(fused);
  }
  jit::push(stack, interchangeable ? seen : fused);
}

void add_watched_branch(jit::Node* fused) {
  jit::Graph& graph = *fused->owningGraph();
  const jit::WithInsertPoint after_fused(fused->next());
  jit::Value* watched = graph.insert(c10::Symbol::fromQualString("halfwatch::watched"), {});
  jit::Node* branch = graph.insertNode(graph.create(jit::prim::If, {watched}, 0));
  for (jit::Value* output : fused->outputs()) {
    output->replaceAllUsesWith(branch->addOutput()->setType(output->type()));
  }
  jit::Block* with_watch = branch->addBlock();
  jit::Block* without = branch->addBlock();
  const jit::WithInsertPoint inside(with_watch);
  const auto seen = jit::insertGraph(graph, *fused->g(jit::attr::Subgraph), fused->inputs());
  for (size_t i = 0; i < seen.size(); ++i) {
    jit::Value* output = fused->output(i);
    const bool tensor = output->type()->kind() == c10::TensorType::Kind;
    const auto symbol = c10::Symbol::fromQualString("halfwatch::adopt");
    with_watch->registerOutput(tensor ? graph.insert(symbol, {seen[i], output}) : output);
    without->registerOutput(output);
  }
}

void find_fused(jit::Block* block, std::vector<jit::Node*>& found) {
  for (jit::Node* node : block->nodes()) {
    for (jit::Block* inner : node->blocks()) find_fused(inner, found);
    const bool fused = node->kind() == jit::prim::TensorExprGroup ||
                       node->kind() == jit::prim::FusionGroup ||
                       node->kind() == jit::prim::oneDNNFusionGroup;
    if (fused && node->hasAttribute(jit::attr::Subgraph) &&
        node->g(jit::attr::Subgraph)->inputs().size() == node->inputs().size()) {
      found.push_back(node);
    }
  }
}

void show_fused_ops(std::shared_ptr<jit::Graph>& graph) {
  std::vector<jit::Node*> fused;
  find_fused(graph->block(), fused);
  for (jit::Node* node : fused) add_watched_branch(node);
}

// At load time, since a model may be optimised long before the first watch.
const bool registered = [] {  // NOLINT(*-throwing-static-initialization)
  constexpr auto kOpaque = c10::AliasAnalysisKind::CONSERVATIVE;
  const jit::RegisterOperators operators({
      jit::Operator(
          "halfwatch::watched() -> bool",
          [](jit::Stack& stack) { jit::push(stack, hook_active()); }, kOpaque),
      jit::Operator("halfwatch::adopt(Tensor seen, Tensor fused) -> Tensor", adopt, kOpaque),
  });
  jit::registerPostPass(show_fused_ops);
  return true;
}();

}  // namespace
}  // namespace halfwatch::detail
