// repair for TorchScript.

#include <ATen/ops/scalar_tensor.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <halfwatch/detail/repair.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/dead_code_elimination.h>
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include "core/cause.h"
#include "repair/script_graph.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

namespace jit = torch::jit;
namespace aten = c10::aten;

using Memo = c10::IValue::HashIdentityIValueMap;
using Convert = c10::function_ref<at::Tensor(const at::Tensor&)>;

/// Gives each tensor in the value that has no copy yet the one that `convert` makes.
void convert_tensors(const c10::IValue& value, Memo& memo, Convert convert) {
  const NoHookGuard no_hook;
  value.visit([&](const c10::IValue& part) {
    if (part.isTensor() && !memo.contains(part))
      memo[part] = part.toTensor().defined() ? convert(part.toTensor()) : at::Tensor();
    return false;
  });
}

c10::IValue copy_in(const c10::IValue& value, at::ScalarType dtype, Memo& memo) {
  convert_tensors(value, memo, [&](const at::Tensor& tensor) {
    return tensor.scalar_type() == at::kFloat ? tensor.to(dtype, false, /*copy=*/true)
                                              : tensor.clone();
  });
  return value.deepcopy(memo);
}

/// The tensors, and a tensor for each number.
void gather_outputs(const c10::IValue& result, Tensors& outputs) {
  const NoHookGuard no_hook;
  result.visit([&](const c10::IValue& part) {
    if (part.isTensor()) gather(part.toTensor(), outputs);
    if (part.isScalar())
      outputs.push_back(at::scalar_tensor(part.toScalar(), part.toScalar().type()));
    return false;
  });
}

/// Puts the copies in `memo` in place of the code's constants.
void replace_constants(ScriptGraph& script, Memo& memo) {
  for (size_t i = 0; i < script.places.size(); ++i) {
    jit::Node* node = script.places[i].node;
    if (node->kind() != c10::prim::Constant) continue;
    const c10::IValue copy =
        copy_in(script.weights.at(script.graph.nodes[i].results[0]), at::kFloat, memo);
    copy.isTensor() ? node->t_(c10::attr::value, copy.toTensor())
                    : node->ival_(c10::attr::value, copy);
  }
}

thread_local const Observe* current_observer =
    nullptr;  // NOLINT(*-avoid-non-const-global-variables)

void show_to_observer(jit::Stack& stack) {
  const auto results = jit::pop(stack).toTuple();
  const auto args = jit::pop(stack).toTuple();
  const int64_t index = jit::pop(stack).toInt();
  if (current_observer != nullptr)
    (*current_observer)(index, args->elements().asArrayRef(), results->elements().asArrayRef());
}

void add_observation(ScriptGraph& script) {
  static const jit::RegisterOperators operators(
      {jit::Operator("halfwatch::saw(int node, Any args, Any results) -> ()", show_to_observer,
                     c10::AliasAnalysisKind::CONSERVATIVE)});
  jit::Graph& code = *script.code;
  for (size_t i = 0; i < script.places.size(); ++i) {
    const ScriptGraph::Place& place = script.places[i];
    const Graph::Node::Kind kind = script.graph.nodes[i].kind;
    const jit::WithInsertPoint here(kind == Graph::Node::Kind::input   ? *code.nodes().begin()
                                    : kind == Graph::Node::Kind::store ? place.node
                                                                       : place.node->next());
    std::vector<jit::Value*> args;
    args.reserve(place.inputs.size());
    for (const size_t input : place.inputs) args.push_back(place.node->input(input));
    code.insertNode(code.create(c10::Symbol::fromQualString("halfwatch::saw"),
                                {code.insertConstant(static_cast<int64_t>(i)),
                                 code.insertNode(code.createTuple(args))->output(),
                                 code.insertNode(code.createTuple(place.results))->output()},
                                0));
  }
}

class Writer {
 public:
  Writer(ScriptGraph& script, const Conversion& conversion)
      : script_(script), code_(*script.code), conversion_(conversion) {}

  void write() {
    for (size_t i = 0; i < script_.places.size(); ++i)
      edit(script_.places[i], conversion_.edits[i]);
    for (const auto& [old, value] : replaced_) old->replaceAllUsesWith(value);
    jit::EliminateDeadCode(script_.code);
  }

 private:
  void edit(const ScriptGraph::Place& place, const Conversion::Edit& edit) {
    jit::Node* node = place.node;
    const jit::WithInsertPoint here(node);
    // Code that asks for a dtype takes the same branches as in fp32, which are the verified ones.
    if (node->kind() == c10::prim::dtype && script_.ids.contains(node->input()) &&
        conversion_.is_narrow(script_.ids.at(node->input()))) {
      replaced_.emplace_back(node->output(), code_.insertConstant(at::kFloat));
    }
    for (const Conversion::Cast& how : edit.casts) {
      const size_t input = place.inputs[how.position];
      node->replaceInput(input, cast(node->input(input), how, node));
    }
    for (const size_t position : edit.masks) {
      const size_t input = place.inputs[position];
      const c10::TypePtr type = node->input(input)->type();
      const NoHookGuard no_hook;
      node->replaceInput(
          input,
          code_.insertConstant(type->kind() == c10::TensorType::Kind
                                   ? c10::IValue(at::scalar_tensor(conversion_.lowest, at::kDouble))
                                   : c10::IValue(conversion_.lowest)));
    }
    if (edit.dtype_position)
      node->replaceInput(place.inputs[*edit.dtype_position], code_.insertConstant(edit.dtype));
    if (edit.borrows_type)
      replaced_.emplace_back(node->output(), code_.insert(aten::to, {node->input(0), edit.dtype}));
  }

  jit::Value* cast(jit::Value* value, const Conversion::Cast& how, jit::Node* reader) {
    if (how.unseen) {  // these leave integers alone
      return how.dtype == at::kFloat
                 ? code_.insert(aten::_autocast_to_full_precision, {value, true, true})
                 : code_.insert(aten::_autocast_to_reduced_precision,
                                {value, true, true, how.dtype, how.dtype});
    }
    if (const auto made = casts_.find(value); made != casts_.end()) {
      for (jit::Block* block = reader->owningBlock(); block != nullptr;) {
        if (block == made->second->node()->owningBlock()) return made->second;
        block = block->owningNode() == nullptr ? nullptr : block->owningNode()->owningBlock();
      }
    }
    jit::Value* from =
        how.saturates ? code_.insert(aten::clamp_min, {value, conversion_.lowest}) : value;
    jit::Value* result = code_.insert(aten::to, {from, how.dtype});
    result->node()->setSourceRange(reader->sourceRange());
    if (how.shared) casts_[value] = result;
    return result;
  }

  ScriptGraph& script_;
  jit::Graph& code_;
  const Conversion& conversion_;
  std::unordered_map<jit::Value*, jit::Value*> casts_;
  std::vector<std::pair<jit::Value*, jit::Value*>> replaced_;
};

/// A module with the attributes of `held`, and with the code as its only method.
jit::Module with_method(const jit::Module& held, const c10::FunctionSchema& schema,
                        const std::shared_ptr<jit::Graph>& code) {
  const c10::ClassType& type = *held.type();
  jit::Module module(type.name().value_or(c10::QualifiedName("Repaired")),
                     std::make_shared<jit::CompilationUnit>());
  for (size_t i = 0; i < type.numAttributes(); ++i) {
    module.register_attribute(type.getAttributeName(i), type.getAttribute(i),
                              held._ivalue()->getSlot(i), type.is_parameter(i), type.is_buffer(i));
  }
  code->inputs()[0]->setType(module.type());
  std::vector<c10::Argument> arguments = schema.arguments();
  arguments[0] = arguments[0].cloneWithType(module.type());
  const c10::QualifiedName name(module.type()->name().value_or(c10::QualifiedName()),
                                schema.name());
  jit::Function* method = module._ivalue()->compilation_unit()->create_function(name, code);
  method->setSchema(schema.cloneWithArguments(std::move(arguments)));
  module.type()->addMethod(method);
  return module;
}

const jit::Function& method_of(const jit::Module& model, const std::string& name) {
  const jit::Function* method = model.type()->findMethod(name);
  if (method == nullptr) throw Error(fmt::format("repair: the model has no method '{}'", name));
  if (!model.type()->getForwardHooks().empty() || !model.type()->getForwardPreHooks().empty())
    throw Error("repair: the model has hooks of its own; wrap it in a module that calls it");
  return *method;
}

}  // namespace

struct ScriptRepair::Source {
  Source(const jit::Module& model, const std::string& name, const Inputs& given,
         at::ScalarType dtype)
      : model(model), method(method_of(model, name)), flat(flattened(model, method)) {
    for (jit::Stack stack : given) {
      stack.insert(stack.begin(), model._ivalue());
      try {
        method.getSchema().checkAndNormalizeInputs(stack);
      } catch (const c10::Error& error) {
        throw Error(fmt::format("repair: input {}: {}", inputs.size() + 1, cause_of(error)));
      }
      inputs.emplace_back(stack.begin() + 1, stack.end());
    }
    add_steps(dtype);
  }

  void add_steps(at::ScalarType dtype) {
    std::vector<Tensors> calls(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) gather(inputs[i], calls[i]);
    const Steps made(calls, dtype);
    free_sizes = made.sizes;
    for (const Tensors& step : made.steps) {
      Memo memo;
      for (size_t i = 0; i < step.size(); ++i) memo[calls[made.source][i]] = step[i];
      jit::Stack stack = inputs[made.source];
      for (c10::IValue& arg : stack) arg = arg.deepcopy(memo);
      inputs.push_back(std::move(stack));
    }
  }

  [[nodiscard]] Runner runner(const c10::IValue& self, at::ScalarType dtype,
                              std::function<void(jit::Stack&)> run) const {
    return [this, self, dtype, run = std::move(run)](size_t input) {
      jit::Stack stack{self};
      Memo memo;
      for (const c10::IValue& arg : inputs.at(input)) stack.push_back(copy_in(arg, dtype, memo));
      const c10::NoGradGuard no_grad;
      run(stack);
      Tensors outputs;
      for (const c10::IValue& result : stack) gather_outputs(result, outputs);
      return outputs;
    };
  }

  [[nodiscard]] Runner runner(const jit::Module& written, at::ScalarType dtype) const {
    return runner(written._ivalue(), dtype, [written, name = method.name()](jit::Stack& stack) {
      // Fused kernels round less often, and a first call has none.
      const jit::GraphOptimizerEnabledGuard plain(false);
      written.get_method(name).function().run(stack);
    });
  }

  [[nodiscard]] Runner observed(const Observe& observer) const {
    ScriptGraph script(model, flat);
    Memo memo;
    const c10::IValue self = copy_in(model._ivalue(), at::kFloat, memo);
    replace_constants(script, memo);
    add_observation(script);
    return runner(self, at::kFloat,
                  [observer, code = jit::Code(script.code, method.name())](jit::Stack& stack) {
                    const Observe* const outer = std::exchange(current_observer, &observer);
                    const auto restore = c10::make_scope_exit([&] { current_observer = outer; });
                    jit::InterpreterState(code).run(stack);
                  });
  }

  [[nodiscard]] jit::Module write(const Conversion& conversion) const {
    ScriptGraph script(model, flat);
    Memo memo;
    for (const auto& weight : script.weights) {
      convert_tensors(weight.second, memo, [&](const at::Tensor& tensor) {
        return conversion.stored(tensor, weight.first);
      });
    }
    const at::ScalarType of_unread = script.calls_modules ? at::kFloat : conversion.narrow;
    const jit::Module held = copy_in(model._ivalue(), of_unread, memo).toModule();
    replace_constants(script, memo);
    Writer(script, conversion).write();
    return with_method(held, method.getSchema(), script.code);
  }

  [[nodiscard]] Program program() const {
    return {.graph = ScriptGraph(model, flat).graph,
            .inputs = inputs.size() - (free_sizes.empty() ? 0 : kSteps),
            .free_sizes = free_sizes,
            .beyond_limits = true,
            .observed = [this](const Observe& observer) { return observed(observer); },
            .written =
                [this](const Conversion& conversion) {
                  return runner(write(conversion), conversion.narrow);
                }};
  }

  jit::Module model;
  const jit::Function& method;
  std::shared_ptr<jit::Graph> flat;
  Inputs inputs;  // and then the steps
  std::string free_sizes;
};

ScriptRepair::ScriptRepair(const jit::Module& model, const std::string& method,
                           const Inputs& inputs, at::ScalarType dtype, const RepairOptions& options,
                           bool unfused)
    : source_(std::make_shared<Source>(model, method, inputs, dtype)),
      search(source_->program(), dtype, options, unfused) {
  std::vector<std::string> others;
  for (const jit::Function* other : model.type()->methods()) {
    if (other->name() != method && !other->name().starts_with('_')) others.push_back(other->name());
  }
  if (others.empty()) return;
  search.plan.warnings.push_back(fmt::format(
      "the repaired model has only the method {}, without {}", method, fmt::join(others, ", ")));
}

jit::Module ScriptRepair::write() const { return source_->write(search.conversion); }

Runner ScriptRepair::runner(const jit::Module& written) const {
  return source_->runner(written, search.conversion.narrow);
}

}  // namespace halfwatch::detail

namespace halfwatch {

Repaired<torch::jit::Module> repair(const torch::jit::Module& model,
                                    const std::vector<std::vector<c10::IValue>>& inputs,
                                    c10::ScalarType dtype, const RepairOptions& options) {
  const detail::ScriptRepair repair(model, "forward", inputs, dtype, options, /*unfused=*/false);
  repair.search.check();
  return {repair.write(), repair.search.plan};
}

}  // namespace halfwatch
