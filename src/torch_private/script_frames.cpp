// LibTorch gives its interpreter's place only as text, which takes longer to build than most ops
// take to watch. The frames themselves are a member of a private class, behind a private
// thread-local pointer. No offset is assumed: both are found by running a graph of one node, whose
// interpreter, code and instruction are known.

#include "torch_private/script_frames.h"

#include <link.h>
#include <torch/csrc/jit/runtime/interpreter.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

using ScriptFrame = torch::jit::interpreter::Frame;
using Words = std::span<const void* const>;

/// This thread's copy of the thread-local variables of the library that has the interpreter.
Words interpreters_variables() {
  Words found;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* out) {
        const auto code = reinterpret_cast<uintptr_t>(&torch::jit::in_torchscript_runtime);
        bool has_code = false;
        size_t bytes = 0;
        for (const auto& segment : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
          if (segment.p_type == PT_TLS) bytes = segment.p_memsz;
          has_code |= segment.p_type == PT_LOAD &&
                      code - (info->dlpi_addr + segment.p_vaddr) < segment.p_memsz;
        }
        if (has_code && info->dlpi_tls_data != nullptr) {
          *static_cast<Words*>(out) = {static_cast<const void**>(info->dlpi_tls_data),
                                       bytes / sizeof(void*)};
        }
        return has_code ? 1 : 0;
      },
      &found);
  return found;
}

/// Of a class whose only member is a smart pointer.
template <class Handle>
const void* target_of(const Handle& handle) {
  const void* target = nullptr;
  std::memcpy(static_cast<void*>(&target), static_cast<const void*>(&handle), sizeof(target));
  return target;
}

/// Reads those words of the interpreter as the two ends of a vector.
std::span<const ScriptFrame> frames_at(const void* interpreter, size_t word) {
  const auto* const ends = static_cast<const ScriptFrame* const*>(interpreter) + word;
  return {ends[0], ends[1]};
}

struct InterpreterLayout {
  size_t pointer;  // the word, among the thread-local variables
  size_t frames;   // the word, in the interpreter
};

/// Called by `node` as it runs.
std::optional<InterpreterLayout> recognise(const void* interpreter, const torch::jit::Code& code,
                                           const torch::jit::Node& node) {
  constexpr size_t kMostWords = 48;
  const Words variables = interpreters_variables();
  if (std::ranges::count(variables, interpreter) != 1) return std::nullopt;
  const auto* const words = static_cast<const uintptr_t*>(interpreter);
  for (size_t word = 0; word < kMostWords; ++word) {
    if (words[word + 1] - words[word] != sizeof(ScriptFrame) || words[word + 2] != words[word + 1])
      continue;
    const ScriptFrame& frame = frames_at(interpreter, word).front();
    const auto& nodes = code.instructions_source();
    if (frame.function.get() != target_of(code) || frame.pc >= nodes.size() ||
        nodes[frame.pc]->kind() != node.kind())
      return std::nullopt;
    return InterpreterLayout{
        static_cast<size_t>(std::ranges::find(variables, interpreter) - variables.begin()), word};
  }
  return std::nullopt;
}

std::optional<InterpreterLayout> find_layout() {
  namespace jit = torch::jit;
  const NoHookGuard no_hook;
  std::function<void()> look;
  const auto graph = std::make_shared<jit::Graph>();
  jit::Node* const node =
      graph->insertNode(new jit::ProfileIValueOp(graph.get(), [&](jit::Stack& stack) {
        jit::pop(stack);  // the frame's number
        look();
      }));
  graph->registerOutput(node->addOutput());
  node->addInput(graph->addInput());  // so that it is not the first instruction
  const jit::Code code(graph, "halfwatch");
  jit::InterpreterState interpreter(code);
  std::optional<InterpreterLayout> layout;
  look = [&] { layout = recognise(target_of(interpreter), code, *node); };
  jit::Stack stack(1);
  interpreter.run(stack);
  return layout;
}

}  // namespace

std::span<const ScriptFrame> script_frames() {
  static const std::optional<InterpreterLayout> layout = find_layout();
  thread_local const void* const* interpreter = nullptr;
  if (interpreter == nullptr) {
    if (!layout || !torch::jit::in_torchscript_runtime()) return {};
    interpreter = &interpreters_variables()[layout->pointer];
  }
  return *interpreter != nullptr ? frames_at(*interpreter, layout->frames)
                                 : std::span<const ScriptFrame>();
}

}  // namespace halfwatch::detail
