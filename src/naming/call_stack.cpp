#include "naming/call_stack.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/recycle.h"
#include "naming/frame.h"
#include "naming/host.h"
#include "naming/native_lines.h"
#include "naming/python_lines.h"
#include "naming/script_stack.h"

namespace halfwatch::detail {

struct CallStack {
  const std::vector<std::string>* compiled = nullptr;
  std::vector<torch::jit::StackEntry> script;
  Host::Lines hosted;
  std::shared_ptr<const ReturnAddresses> native;
  std::source_location guard;
};

namespace {

constexpr size_t kMostLines = std::tuple_size_v<Host::Lines>;

std::vector<std::string> script_lines(const std::vector<torch::jit::StackEntry>& stack) {
  std::vector<std::string> lines;
  for (const torch::jit::StackEntry& entry : stack) {
    // A loaded model's ranges are in its serialised code, which points on to the Python source.
    const torch::jit::SourceRange range =
        entry.range.findSourceRangeThatGenerated().value_or(entry.range);
    if (!range.source()) continue;
    if (auto traced = traced_lines(range.text().str()); !traced.empty()) return traced;
    const auto place = range.file_line_col();
    if (!place) continue;
    const auto& [file, line, column] = *place;
    if (line > 0 && !file.empty() && !in_torch_package(file))
      lines.push_back(fmt::format("{}:{}", file, line));
  }
  return lines;
}

}  // namespace

std::string line_of(const torch::jit::SourceRange& range) {
  const std::vector<std::string> lines = script_lines({{"", range}});
  return lines.empty() ? "" : lines[0];
}

CallStackPtr take_call_stack(const Frame& frame) {
  auto stack = make_recycled<CallStack>();
  if (frame.compiled) stack->compiled = &frame.compiled->place->lines;
  stack->script = script_stack();
  if (host() != nullptr) {
    stack->hosted = host()->lines();
  } else {
    // A package has no debug information, and a walk through its frames finds nothing better.
    if (stack->compiled == nullptr) stack->native = return_addresses();
    stack->guard = frame.where;
  }
  return stack;
}

CallStackPtr with_compiled_lines(const CallStackPtr& stack, const std::vector<std::string>& lines) {
  auto copy = stack ? std::make_shared<CallStack>(*stack) : std::make_shared<CallStack>();
  copy->compiled = &lines;
  return copy;
}

std::vector<std::string> lines_of(const CallStack& stack, bool read_debug_info) {
  std::vector<std::string> lines = script_lines(stack.script);
  if (stack.compiled != nullptr)
    lines.insert(lines.begin(), stack.compiled->begin(), stack.compiled->end());
  for (const auto& line : stack.hosted) {
    if (line) lines.push_back(*line);
  }
  const std::string guard = stack.guard.line() == 0
                                ? ""
                                : fmt::format("{}:{}", stack.guard.file_name(), stack.guard.line());
  if (read_debug_info && stack.native && lines.size() < kMostLines) {
    for (NativeLine& line : native_lines(*stack.native, kMostLines - lines.size())) {
      if (lines.empty() && !line.exact && !guard.empty()) line.text += ", under " + guard;
      lines.push_back(std::move(line.text));
    }
  }
  if (lines.empty() && !guard.empty()) lines.push_back(guard);
  // A lambda or a macro is often called on its own line.
  lines.erase(std::ranges::unique(lines).begin(), lines.end());
  // The host's last line may be the only one in the user's own files.
  if (lines.size() > kMostLines && stack.hosted[0]) lines[kMostLines - 1] = lines.back();
  lines.resize(std::min(lines.size(), kMostLines));
  return lines;
}

}  // namespace halfwatch::detail
