#include "naming/script_stack.h"

#include <ATen/record_function.h>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>
#include <optional>

namespace halfwatch::detail {
namespace {

struct Entered {
  std::weak_ptr<c10::ClassType> type;
  std::optional<bool> frozen;  // worked out when it is first needed
};

Entered& entered() {
  thread_local Entered last;
  return last;
}

/// Code as it was written has no inlined calls.
bool has_inlined_calls(const torch::jit::Block* block) {
  return std::any_of(block->nodes().begin(), block->nodes().end(), [](const auto* node) {
    return node->callstack() || std::ranges::any_of(node->blocks(), has_inlined_calls);
  });
}

bool is_frozen(const c10::ClassType& type) {
  if (!type.compilation_unit()) return true;  // its methods have gone with that
  for (torch::jit::Function* method : type.methods()) {
    const auto* function = torch::jit::tryToGraphFunction(*method);
    if (function != nullptr && has_inlined_calls(function->graph()->block())) return true;
  }
  return std::ranges::any_of(type.containedTypes(), [](const c10::TypePtr& attribute) {
    return attribute->is_module() && is_frozen(attribute->expectRef<c10::ClassType>());
  });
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
  if (!torch::jit::in_torchscript_runtime()) return {};
  Entered& last = entered();
  if (const c10::ClassTypePtr type = last.type.lock()) {
    if (!last.frozen) last.frozen = is_frozen(*type);
    if (*last.frozen) return {};
  }
  return torch::jit::currentCallstack();
}

}  // namespace halfwatch::detail
