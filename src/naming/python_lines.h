#pragma once

// The Python lines in a TorchScript model, which may have been made on another machine.

#include <string>
#include <string_view>
#include <vector>

namespace halfwatch::detail {

bool in_torch_package(std::string_view file);

/// For a traced op, the tracer writes the Python stack in place of source code, a line
/// "file(12): function" for each frame. Returns the user's frames as "file:12", innermost first,
/// and nothing for any other text.
std::vector<std::string> traced_lines(std::string_view source);

}  // namespace halfwatch::detail
