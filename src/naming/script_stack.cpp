#include "naming/script_stack.h"

#include <ATen/record_function.h>
#include <torch/csrc/jit/api/compilation_unit.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>
#include <optional>
#include <unordered_set>

namespace halfwatch::detail {
namespace {

struct Entered {
  std::weak_ptr<c10::ClassType> type;
  std::optional<bool> sound;  // worked out when it is first needed
};

Entered& entered() {
  thread_local Entered last;
  return last;
}

using Functions = std::unordered_set<const torch::jit::Function*>;

void add_inlined(const torch::jit::Block* block, Functions& inlined) {
  for (const torch::jit::Node* node : block->nodes()) {
    for (auto call = node->callstack(); call; call = (*call)->callee())
      inlined.insert((*call)->function());
    for (const torch::jit::Block* inner : node->blocks()) add_inlined(inner, inlined);
  }
}

bool has_inlined_a_dead_function(const c10::ClassType& type) {
  const auto code = type.compilation_unit();
  if (!code) return true;  // its methods have gone with that
  Functions inlined;
  for (torch::jit::Function* method : type.methods()) {
    if (const auto* function = torch::jit::tryToGraphFunction(*method))
      add_inlined(function->graph()->block(), inlined);
  }
  if (!inlined.empty()) {
    for (const torch::jit::Function* alive : code->get_functions()) inlined.erase(alive);
  }
  return !inlined.empty() ||
         std::ranges::any_of(type.containedTypes(), [](const c10::TypePtr& attribute) {
           return attribute->is_module() &&
                  has_inlined_a_dead_function(attribute->expectRef<c10::ClassType>());
         });
}

bool can_be_read() {
  if (!torch::jit::in_torchscript_runtime()) return false;
  Entered& last = entered();
  if (!last.sound) {
    const c10::ClassTypePtr type = last.type.lock();
    last.sound = !type || !has_inlined_a_dead_function(*type);
  }
  return *last.sound || last.type.expired();
}

std::unique_ptr<at::ObserverContext> note_call(const at::RecordFunction& call) {
  if (call.inputs().empty() || !call.inputs()[0].isModule()) return nullptr;
  const c10::ClassTypePtr type = call.inputs()[0].toObjectRef().type();
  if (entered().type.lock() != type) entered() = {type, std::nullopt};
  return nullptr;
}

}  // namespace

void note_script_calls() {
  [[maybe_unused]] static const at::CallbackHandle handle =
      at::addGlobalCallback(at::RecordFunctionCallback(note_call).needsInputs(true).scopes(
          {at::RecordScope::TORCHSCRIPT_FUNCTION}));
}

std::vector<torch::jit::StackEntry> script_stack() {
  return can_be_read() ? torch::jit::currentCallstack() : std::vector<torch::jit::StackEntry>();
}

std::vector<std::string> script_hierarchy() {
  return can_be_read() ? torch::jit::currentModuleHierarchy() : std::vector<std::string>();
}

}  // namespace halfwatch::detail
