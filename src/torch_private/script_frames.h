#pragma once

#include <torch/csrc/jit/runtime/interpreter/frame.h>

#include <span>

namespace halfwatch::detail {

/// The TorchScript interpreter's frames on this thread, outermost first. Empty outside TorchScript,
/// and with a LibTorch in which they cannot be found.
std::span<const torch::jit::interpreter::Frame> script_frames();

}  // namespace halfwatch::detail
