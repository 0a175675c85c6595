#pragma once

#include <c10/core/DispatchKey.h>

#include "naming/frame.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {

inline constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, kHookKey);

/// The hook's kernel for any op: takes it past this thread's listeners.
void fallback(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
              torch::jit::Stack* stack);

/// The short way past them, for when one passive listener is all there is. The kernel then calls
/// the op itself, with the hook off.
class PassiveObserver {
 public:
  PassiveObserver(const Op& op, c10::DispatchKeySet keys);

  explicit operator bool() const { return frame_ != nullptr; }
  void returned(Arguments args, Arguments results) const;
  void threw(Arguments args, const std::exception& error) const;

 private:
  const Op& op_;
  std::shared_ptr<const Frame> frame_;
};

/// Runs the user's reactions to new findings where no exception may leave: a package would turn it
/// into an error code. The listener throws it later.
void react_in_kernel(const Listeners& listeners);

/// Whether this thread is inside a custom op.
bool in_custom_op();

/// Registers the hook, once. Throws Error if LibTorch is not the version built for, or if something
/// else has claimed the hook's dispatch key.
void install_hook();

}  // namespace halfwatch::detail
