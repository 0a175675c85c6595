#include "naming/python_lines.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/name.h"

namespace halfwatch::detail {

bool in_torch_package(std::string_view file) {
  // A user's project may well have a folder named torch.
  return contains_any(file, {"-packages/torch/", "/torch/nn/", "/torch/jit/", "/torch/ao/",
                             "/torch/autograd/", "/torch/functional.py", "/torch/_"});
}

std::vector<std::string> traced_lines(std::string_view source) {
  std::vector<std::string> lines;
  while (!source.empty()) {
    const std::string_view frame = first_line(source);
    source.remove_prefix(std::min(frame.size() + 1, source.size()));
    const size_t close = frame.rfind("): ");
    const size_t open = frame.rfind('(', close);
    if (close == std::string_view::npos || open == std::string_view::npos) return {};
    const std::string_view file = frame.substr(0, open);
    const std::string_view line = frame.substr(open + 1, close - open - 1);
    if (line.empty() || line.find_first_not_of("0123456789") != std::string_view::npos) return {};
    if (line != "0" && !in_torch_package(file)) lines.push_back(fmt::format("{}:{}", file, line));
  }
  return lines;
}

}  // namespace halfwatch::detail
