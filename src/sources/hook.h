#pragma once

#include <c10/core/DispatchKey.h>
#include <c10/util/FunctionRef.h>

#include "naming/frame.h"

namespace halfwatch::detail {

/// Takes an op past this thread's listeners. `run` calls its kernel with these dispatch keys and
/// returns the results, which a non-empty `replacement` then overrides.
void intercept(const Op& op, Arguments args, c10::DispatchKeySet keys,
               std::vector<c10::IValue>& replacement,
               c10::function_ref<Arguments(c10::DispatchKeySet)> run);

/// Runs the user's reactions to new findings where no exception may leave: a package would turn it
/// into an error code. The listener throws it later.
void react_in_kernel(const Listeners& listeners);

/// Whether this thread is inside a custom op.
bool in_custom_op();

/// Registers the hook, once. Throws Error if LibTorch is not the version built for, or if something
/// else has claimed the hook's dispatch key.
void install_hook();

void set_hook_enabled(bool enabled);
bool hook_enabled();

}  // namespace halfwatch::detail
