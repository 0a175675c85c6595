#pragma once

#include <c10/core/DispatchKey.h>
#include <c10/util/FunctionRef.h>

#include <atomic>

#include "hook/op.h"

namespace halfwatch::detail {

struct Frame;

/// One op on its way through the hook.
struct Call {
  const Op& op;
  const Frame& frame;
  Arguments args;  // stays valid after the op has run
  bool inside_custom_op;
  std::vector<c10::IValue>& replacement;  // results that a plan gives for an op that threw
  Arguments results{};
  at::Tensor planned{};  // its result in fp32, if a plan computed that
};

/// Takes an op past this thread's listeners. `run` calls its kernel with these dispatch keys and
/// returns the results, which a non-empty `replacement` then overrides.
void intercept(const Op& op, Arguments args, c10::DispatchKeySet keys,
               std::vector<c10::IValue>& replacement,
               c10::function_ref<Arguments(c10::DispatchKeySet)> run);

/// A watch or a plan. Its own tensor ops do not come back to the hook.
class Listener {
 public:
  using Proceed = c10::function_ref<void()>;

  Listener() = default;
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  virtual ~Listener() = default;

  /// Calls `proceed` once, which runs the op.
  virtual void handle(Call& call, Proceed proceed) = 0;
  /// Runs the user's reaction to findings, once every listener has seen the op. May throw.
  virtual void deliver() {}
  /// In the child, where a thread that is gone may have held any lock.
  virtual void forked() {}
  virtual void unobserved(std::string_view /*name*/, std::string_view /*reason*/) {}

  std::atomic<bool> closed{false};
  std::atomic<bool> has_news{false};
  bool innermost = false;  // a plan: watches are to see its effect
  bool nested = false;
};

/// Registers the hook, once. Throws Error if LibTorch is not the version built for, or if something
/// else has claimed the hook's dispatch key.
void install_hook();

void set_hook_enabled(bool enabled);
bool hook_enabled();

/// Calls `fn` with the hook off, and nothing else changed.
void unwatched(c10::function_ref<void()> fn);

/// Whether this thread's ops now reach a listener.
bool hook_active();

}  // namespace halfwatch::detail
