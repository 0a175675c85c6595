#pragma once

#include <memory>
#include <string>
#include <vector>

namespace torch::jit {
struct SourceRange;
}

namespace halfwatch::detail {

struct Frame;

/// Where an op was called from, in a form that is quick to take and slow to read.
struct CallStack;
using CallStackPtr = std::shared_ptr<const CallStack>;

/// Of the op that this thread is running.
CallStackPtr take_call_stack(const Frame& frame);

/// The same callers, for another op of a compiled model. `lines` must never be destroyed.
CallStackPtr with_compiled_lines(const CallStackPtr& stack, const std::vector<std::string>& lines);

/// The user's "file:line" and a few callers, innermost first: from a compiled model or TorchScript,
/// then from the host language or else C++. Failing all those, the line of the innermost Scope or
/// Watch. C++ lines need `read_debug_info`, which takes a while the first time.
std::vector<std::string> lines_of(const CallStack& stack, bool read_debug_info);

/// The user's "file:line" for a node of a TorchScript graph, or empty.
std::string line_of(const torch::jit::SourceRange& range);

}  // namespace halfwatch::detail
