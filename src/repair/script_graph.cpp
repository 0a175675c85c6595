#include "repair/script_graph.h"

#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/constant_propagation.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/passes/inline_fork_wait.h>
#include <torch/csrc/jit/passes/lower_tuples.h>
#include <torch/csrc/jit/passes/shape_analysis.h>

#include <algorithm>
#include <numeric>

#include "naming/call_stack.h"

namespace halfwatch::detail {
namespace {

namespace jit = torch::jit;
namespace prim = c10::prim;

// Attributes stay with a node while LibTorch's passes move and copy it.
c10::Symbol module_key() { return c10::Symbol::attr("halfwatch_module"); }
c10::Symbol line_key() { return c10::Symbol::attr("halfwatch_line"); }

struct Submodule {
  jit::Module module;
  std::string path;
};

/// The module that a value is, if attributes alone provenance to it from `self`.
std::optional<Submodule> submodule_of(const jit::Module& top, jit::Value* value) {
  if (!value->type()->is_module()) return std::nullopt;
  if (value == value->owningGraph()->inputs()[0]) return Submodule{top, ""};
  if (value->node()->kind() != prim::GetAttr) return std::nullopt;
  const auto parent = submodule_of(top, value->node()->input());
  if (!parent) return std::nullopt;
  const std::string& name = value->node()->s(c10::attr::name);
  return Submodule{parent->module.attr(name).toModule(),
                   parent->path.empty() ? name : parent->path + "." + name};
}

jit::GraphFunction* callee_of(jit::Node* node) {
  if (node->kind() == prim::CallFunction)
    return jit::tryToGraphFunction(
        *node->input(0)->type()->expectRef<c10::FunctionType>().function());
  if (node->kind() != prim::CallMethod) return nullptr;
  const auto type = node->input(0)->type()->cast<c10::ClassType>();
  return type ? jit::tryToGraphFunction(type->getMethod(node->s(c10::attr::name))) : nullptr;
}

/// A frozen module's nodes point to functions that are gone, which an exception would read.
void mend_call_stack(jit::Node* node) {
  static auto* const stand_in =
      new jit::GraphFunction("frozen", std::make_shared<jit::Graph>(), nullptr);
  if (node->callstack())
    node->setCallStack(c10::make_intrusive<jit::InlinedCallStack>(stand_in, node->sourceRange()));
}

/// LibTorch's inliner does not say which instance of a class a call was to.
void inline_calls(const jit::Module& top, jit::Node* after, jit::Node* before,
                  const std::string& path, const std::string& callers_line) {
  for (jit::Node* next = after->next(); next != before;) {
    jit::Node* node = std::exchange(next, next->next());
    mend_call_stack(node);
    std::string line = line_of(node->sourceRange());
    if (line.empty()) line = callers_line;
    for (jit::Block* block : node->blocks())
      inline_calls(top, block->return_node(), block->return_node(), path, line);
    const jit::WithInsertPoint here(node);
    jit::Graph& graph = *node->owningGraph();
    if (jit::GraphFunction* callee = callee_of(node)) {
      const auto inner = submodule_of(top, node->input(0));
      const std::shared_ptr<jit::Graph> body = callee->graph()->copy();
      jit::InlineForkWait(body);
      jit::Node* start = node->prev();
      const auto outputs = jit::insertGraph(
          graph, *body, node->inputs().slice(node->kind() == prim::CallFunction ? 1 : 0));
      for (size_t i = 0; i < outputs.size(); ++i) node->output(i)->replaceAllUsesWith(outputs[i]);
      inline_calls(top, start, node, inner ? inner->path : path, line);
      node->destroy();
    } else if (node->kind() != prim::Constant) {
      const auto owner = node->kind() == prim::GetAttr && node->s(c10::attr::name) == "training"
                             ? submodule_of(top, node->input())
                             : std::nullopt;
      if (owner)
        node->output()->replaceAllUsesWith(graph.insertConstant(owner->module.is_training()));
      node->s_(module_key(), path)->s_(line_key(), line);
    }
  }
}

bool may_hold_tensors(const c10::TypePtr& type) {
  if (type->kind() == c10::TensorType::Kind || type->kind() == c10::AnyType::Kind) return true;
  if (type->kind() == c10::ClassType::Kind) return !type->is_module();
  return std::ranges::any_of(type->containedTypes(), may_hold_tensors);
}

bool is_container(const c10::TypePtr& type) {
  return may_hold_tensors(type) && type->kind() != c10::TensorType::Kind;
}

bool carries_data(jit::Value* value) {
  if (!may_hold_tensors(value->type()) || value->node()->kind() == prim::Uninitialized)
    return false;
  const auto constant = jit::toIValue(value);
  if (!constant) return true;
  // A trace holds a Python number as a tensor.
  return constant->isTensor()
             ? constant->toTensor().scalar_type() == at::kFloat || constant->toTensor().dim() > 0
             : !constant->isNone();
}

std::vector<size_t> positions(size_t begin, size_t end) {
  std::vector<size_t> all(end - begin);
  std::iota(all.begin(), all.end(), begin);
  return all;
}

class Reader {
 public:
  Reader(const jit::Module& top, ScriptGraph& script) : top_(top), script_(script) {}

  void read() {
    jit::Graph& code = *script_.code;
    for (jit::Value* input : code.inputs()) {
      if (!carries_data(input)) continue;
      script_.graph.values[id(input)].external = true;
      add(Kind::input, code.param_node(), {}, {input});
    }
    read(code.block());
    for (size_t i = 0; i < code.outputs().size(); ++i) {
      if (!carries_data(code.outputs()[i])) continue;
      const size_t result = new_value(code.outputs()[i]->type());
      script_.graph.values[result].external = true;
      store(code.return_node(), {i}, result);
    }
  }

 private:
  using Kind = Graph::Node::Kind;

  size_t new_value(const c10::TypePtr& type) {
    script_.graph.values.push_back({.container = is_container(type)});
    return script_.graph.values.size() - 1;
  }

  size_t id(jit::Value* value) {
    const auto [entry, added] = script_.ids.try_emplace(value);
    if (added) entry->second = new_value(value->type());
    return entry->second;
  }

  /// One value for all the names of a tensor, and for all that is put into an attribute.
  size_t weight(const c10::IValue& held, const c10::TypePtr& type, const void* owner,
                const std::string& name) {
    const bool shared = held.isPtrType();
    const auto [entry, added] =
        weights_.try_emplace({shared ? held.internalToPointer() : owner, shared ? "" : name});
    if (added) script_.weights.emplace(entry->second = new_value(type), held);
    return entry->second;
  }

  size_t attribute(const jit::Module& module, const std::string& name) {
    return weight(module.attr(name), module.type()->getAttribute(name), module._ivalue().get(),
                  name);
  }

  Graph::Node& add(Kind kind, jit::Node* at, const std::vector<size_t>& inputs,
                   const std::vector<jit::Value*>& outputs) {
    Graph::Node node{.kind = kind};
    node.set_name(at->kind().toQualString());
    ScriptGraph::Place place{at, inputs};
    if (at->hasAttribute(module_key())) {
      node.module = at->s(module_key());
      node.source = at->s(line_key());
    }
    for (const size_t input : inputs) {
      node.args.emplace_back();
      if (carries_data(at->input(input))) node.args.back().push_back(id(at->input(input)));
    }
    for (jit::Value* output : outputs) {
      if (!carries_data(output)) continue;
      node.results.push_back(id(output));
      place.results.push_back(output);
    }
    script_.places.push_back(std::move(place));
    return script_.graph.nodes.emplace_back(std::move(node));
  }

  void store(jit::Node* at, const std::vector<size_t>& inputs, size_t into) {
    add(Kind::store, at, inputs, {}).results = {into};
  }

  void read(jit::Block* block) {
    for (jit::Node* node : block->nodes()) {
      if (node->kind() == prim::If) {
        read_branches(node);
      } else if (node->kind() == prim::Loop) {
        read_loop(node);
      } else {
        script_.calls_modules |= std::ranges::any_of(node->inputs(), [&](jit::Value* input) {
          return node->kind() != prim::GetAttr && node->kind() != prim::SetAttr &&
                 input->type()->is_module();
        });
        if (std::ranges::any_of(node->inputs(), carries_data) ||
            std::ranges::any_of(node->outputs(), carries_data))
          read_node(node);
      }
      if (node->hasAttribute(module_key()))
        node->removeAttribute(module_key())->removeAttribute(line_key());
    }
  }

  void read_branches(jit::Node* node) {
    for (jit::Block* branch : node->blocks()) {
      read(branch);
      for (size_t i = 0; i < node->outputs().size(); ++i) {
        if (carries_data(node->output(i))) store(branch->return_node(), {i}, id(node->output(i)));
      }
    }
  }

  /// The variables follow the trip count and the condition, or in the body one of those.
  void read_loop(jit::Node* node) {
    jit::Block* body = node->blocks()[0];
    const auto store_variables = [&](jit::Node* at, size_t first) {
      for (size_t i = 0; i < node->outputs().size(); ++i) {
        if (!carries_data(node->output(i))) continue;
        const size_t variable = id(node->output(i));
        script_.ids[body->inputs()[i + 1]] = variable;
        store(at, {first + i}, variable);
      }
    };
    store_variables(node, 2);
    std::vector<Graph::Node>& nodes = script_.graph.nodes;
    const size_t first = nodes.size();
    read(body);
    store_variables(body->return_node(), 1);
    for (size_t i = first; i < nodes.size(); ++i) nodes[i].loop_end = nodes.size();
  }

  void read_node(jit::Node* node) {
    const c10::Symbol kind = node->kind();
    const std::vector<size_t> all = positions(0, node->inputs().size());
    const std::vector<jit::Value*> outputs = node->outputs().vec();
    if (kind == prim::Constant) {
      script_.ids[outputs[0]] =
          weight(jit::toIValue(outputs[0]).value_or(c10::IValue()), outputs[0]->type(), node, "");
      add(Kind::weight, node, {}, outputs);
    } else if ((kind == prim::GetAttr || kind == prim::SetAttr) &&
               node->input(0)->type()->is_module()) {
      read_attribute(node);
    } else if (kind == prim::SetAttr) {
      store(node, {1}, id(node->input(0)));
    } else if (kind == prim::ListConstruct || kind == prim::TupleConstruct ||
               kind == prim::DictConstruct) {
      store(node, all, id(outputs[0]));
    } else if (kind == prim::CallMethod || kind == prim::PythonOp) {
      add(Kind::opaque, node, all, outputs);
    } else {
      read_op(node, all, outputs);
    }
  }

  void read_attribute(jit::Node* node) {
    const auto owner = submodule_of(top_, node->input(0));
    if (!owner) {
      add(Kind::opaque, node, positions(1, node->inputs().size()), node->outputs().vec());
      return;
    }
    const size_t value = attribute(owner->module, node->s(c10::attr::name));
    if (node->kind() == prim::SetAttr) return store(node, {1}, value);
    script_.ids[node->output()] = value;
    add(Kind::weight, node, {}, {node->output()});
  }

  void read_op(jit::Node* node, const std::vector<size_t>& all,
               const std::vector<jit::Value*>& outputs) {
    const c10::FunctionSchema* schema = node->maybeSchema();
    const bool dispatched = schema != nullptr && describe(*schema).handle;
    const bool on_container = !all.empty() && is_container(node->input(0)->type());
    if (dispatched ||
        (schema != nullptr && !on_container && node->kind() != prim::unchecked_cast)) {
      add(Kind::op, node, all, outputs).set_schema(*schema);
      return;
    }
    // TorchScript's own ops on lists, tuples, dicts and objects.
    const bool inserts = on_container && schema != nullptr && schema->is_mutable();
    if (inserts) store(node, positions(1, all.size()), id(node->input(0)));
    if (std::ranges::any_of(outputs, carries_data))
      add(Kind::view, node, inserts ? positions(0, 1) : all, outputs);
  }

  const jit::Module& top_;
  ScriptGraph& script_;
  std::map<std::pair<const void*, std::string>, size_t> weights_;
};

}  // namespace

std::shared_ptr<jit::Graph> flattened(const jit::Module& module, const jit::Function& method) {
  std::shared_ptr<jit::Graph> code = jit::toGraphFunction(method).graph()->copy();
  jit::InlineForkWait(code);
  inline_calls(module, code->return_node(), code->return_node(), "", "");
  jit::EraseShapeInformation(code);  // a trace has noted each dtype
  jit::ConstantPropagationImmutableTypes(code);
  jit::LowerSimpleTuples(code);
  jit::EliminateDeadCode(code);
  return code;
}

ScriptGraph::ScriptGraph(const jit::Module& module, const std::shared_ptr<jit::Graph>& flat)
    : code(flat->copy()) {
  Reader(module, *this).read();
}

}  // namespace halfwatch::detail
