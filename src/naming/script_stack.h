#pragma once

// Freezing a module destroys its other methods, and leaves their addresses in the nodes that it has
// inlined from them. LibTorch's currentCallstack() and currentModuleHierarchy() then read freed
// memory. A saved and loaded copy is sound.

#include <torch/csrc/jit/frontend/source_range.h>

#include <string>
#include <vector>

namespace halfwatch::detail {

/// From now on, each thread notes which TorchScript module it has entered last.
void note_script_calls();

/// Of the TorchScript op that this thread is running. Both are empty if they cannot be read safely.
std::vector<torch::jit::StackEntry> script_stack();
std::vector<std::string> script_hierarchy();

}  // namespace halfwatch::detail
