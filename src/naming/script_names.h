#pragma once

#include "naming/module_index.h"

namespace halfwatch::detail {

/// The path that named_modules() gives the module that the TorchScript interpreter is in; its own
/// hierarchy leaves containers out. Null outside TorchScript and in the root module.
NamePtr script_name(const ModuleIndex& index);

}  // namespace halfwatch::detail
