#pragma once

// An op on its way past those who listen to it.

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <exception>
#include <vector>

#include "ops/op.h"

namespace halfwatch::detail {

struct Frame;

struct Call {
  const Op& op;
  const Frame& frame;
  Arguments args;  // stays valid after the op has run
  bool inside_custom_op;
  Arguments results{};
  std::vector<c10::IValue>* replacement =
      nullptr;  // in handle(): a plan's results for an op that threw
};

/// Ops that every listener must hear of before they run.
inline constexpr uint64_t kAnnounced =
    kCollective | kMetadata | kAdopts | kMutates | kAllocates | kAsserts | kCustom | kTransparent;

/// A watch or a plan. Its own tensor ops do not come back to the hook.
class Listener {
 public:
  using Proceed = c10::function_ref<void()>;

  /// A compiled kernel that has begun. It is destroyed without end() if the kernel throws.
  class Underway {
   public:
    Underway() = default;
    Underway(const Underway&) = delete;
    Underway& operator=(const Underway&) = delete;
    virtual ~Underway() = default;

    virtual void end(const Call& call) = 0;
  };

  Listener() = default;
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  virtual ~Listener() = default;

  /// Calls `proceed` once, which runs the op.
  virtual void handle(Call& call, Proceed proceed) = 0;
  /// In place of handle(), if it is `passive` and the thread's only listener, for an op that is not
  /// announced. It may not be told of one that returns a view.
  virtual void returned(const Call& /*call*/) {}
  virtual void threw(const Call& /*call*/, const std::exception& /*error*/) {}
  /// In place of handle(), for a kernel that its compiled model runs between two probes. One that
  /// leaves its operands as they are begins as an op with kMetadata of the tensors that it writes.
  virtual std::unique_ptr<Underway> begin(Call& /*call*/) { return nullptr; }
  /// For each op of such a kernel. Whole tensors stand for views of them until `make_views`.
  virtual void ran(Call& /*call*/, Proceed /*make_views*/) {}
  /// A compiled model is done with the buffer, and may use it again for another.
  virtual void released(const at::Tensor& /*buffer*/) {}
  /// Runs the user's reaction to findings, once every listener has seen the op. May throw.
  virtual void deliver() {}
  /// Has the next deliver() throw what this one threw, where that could not be passed on.
  virtual void defer(const std::exception_ptr& /*reaction*/) {}
  /// Only while it `follows_tensors`.
  virtual void viewed(const at::Tensor& /*operand*/, const at::Tensor& /*view*/) {}
  virtual void taken_out(const at::Tensor& /*tensor*/) {}
  /// In the parent, just before a fork.
  virtual void forking() {}
  /// In the child, where a thread that is gone may have held any lock. It may add flags, in memory
  /// that the parent shares, to be raised if the child runs an op.
  virtual void forked(std::vector<std::atomic<bool>*>& /*flags*/) {}
  virtual void unobserved(std::string_view /*name*/, std::string_view /*reason*/) {}
  virtual void warn(const std::string& /*warning*/) {}

  std::atomic<bool> closed{false};
  std::atomic<bool> has_news{false};
  std::atomic<bool> follows_tensors{false};  // some tensor holds a suspect, or may turn out to
  bool innermost = false;                    // a plan: watches are to see its effect
  bool nested = false;
  bool passive = false;
};

}  // namespace halfwatch::detail
