#pragma once

// Freezing a module destroys the functions that it has inlined, and leaves their addresses in its
// nodes. LibTorch's currentCallstack() then reads freed memory. A saved and loaded copy is sound.

#include <torch/csrc/jit/frontend/source_range.h>

#include <vector>

namespace halfwatch::detail {

/// From now on, each thread notes which TorchScript module it has entered last.
void note_script_calls();

/// Of the TorchScript op that this thread is running. Empty if its module was frozen here.
std::vector<torch::jit::StackEntry> script_stack();

}  // namespace halfwatch::detail
