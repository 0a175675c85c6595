#include "core/cause.h"

#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <torch/csrc/jit/runtime/jit_exception.h>

#include <algorithm>

#include "core/name.h"

namespace halfwatch::detail {

std::string cause_of(const std::exception& error) {
  constexpr size_t kLongestCause = 500;
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  std::string_view message =
      torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
  message = message.substr(0, message.find_last_not_of(" \n") + 1);
  if (message.find("TorchScript interpreter") == std::string::npos)
    return std::string(first_line(message));

  // The exception's class and its message follow the last excerpt of code.
  const auto* raised = dynamic_cast<const torch::jit::JITException*>(&error);
  const auto type = raised != nullptr ? raised->getPythonClassName() : std::nullopt;
  if (const size_t excerpt = message.rfind("<--- HERE"); excerpt != std::string::npos)
    message.remove_prefix(excerpt);
  size_t start = message.find(fmt::format("\n{}: ", type.value_or("RuntimeError")));
  if (start == std::string::npos) start = message.rfind('\n');
  message.remove_prefix(start + 1);
  std::string cause(message.substr(0, kLongestCause));
  std::ranges::replace(cause, '\n', ' ');
  return message.size() > kLongestCause ? cause + " ..." : cause;
}

}  // namespace halfwatch::detail
