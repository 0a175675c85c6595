#pragma once

// An op on its way past those who listen to it.

#include <c10/util/FunctionRef.h>

#include <atomic>

#include "core/op.h"

namespace halfwatch::detail {

struct Frame;

struct Call {
  const Op& op;
  const Frame& frame;
  Arguments args;  // stays valid after the op has run
  bool inside_custom_op;
  std::vector<c10::IValue>& replacement;  // results that a plan gives for an op that threw
  Arguments results{};
};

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

}  // namespace halfwatch::detail
