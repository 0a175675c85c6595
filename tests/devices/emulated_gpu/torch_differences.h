#pragma once

// Where LibTorch's CUDA kernels differ from its CPU kernels in a way that a watch can see.

#include <ATen/core/dispatch/Dispatcher.h>

namespace emulated {

/// Whether run_kernel() has the op although the CPU has not.
bool only_on_cuda(const std::string& op);

/// Replaces the op's arguments, which are on the CPU, with the results that a GPU would give.
/// Returns false if it would fail a device-side assert.
bool run_kernel(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace emulated
