#pragma once

// The lines of a C++ program, from its stack and its debug information.

#include <string>
#include <vector>

#include "naming/return_addresses.h"

namespace halfwatch::detail {

struct NativeLine {
  std::string text;  // "file:line", or else "function (binary+0x1a2b)"
  bool exact;        // it is the former
};

/// The user's frames, inlined ones too, innermost first. Those of LibTorch, halfwatch and the
/// standard library are left out. Each binary's debug information is read once, and kept.
std::vector<NativeLine> native_lines(const ReturnAddresses& stack, size_t most);

}  // namespace halfwatch::detail
