#pragma once

#include <exception>
#include <string>

namespace halfwatch::detail {

/// The cause on one line, from a message that may come with a TorchScript traceback.
std::string cause_of(const std::exception& error);

}  // namespace halfwatch::detail
