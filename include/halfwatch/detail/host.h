#pragma once

// What the Python binding and the tests need beyond the public interface. Like everything in
// halfwatch::detail, it may change in any release.

#include <halfwatch/remedy.h>
#include <halfwatch/watch.h>

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace halfwatch::detail {

/// The language runtime that the watched program is written in. No C++ lines are looked up while
/// there is one.
class Host {
 public:
  using Lines = std::array<std::shared_ptr<const std::string>, 5>;

  /// "file:line" of the user's frames on this thread, innermost first, and then null. On a GPU it
  /// is called at every op.
  [[nodiscard]] virtual Lines lines() const { return {}; }
  /// Calls `wait` with the runtime's global lock released, so that the two locks cannot deadlock.
  virtual void unlocked(const std::function<void()>& wait) const { wait(); }
  /// Whether Ctrl-C has been pressed, and the runtime has yet to act on it.
  [[nodiscard]] virtual bool interrupted() const { return false; }
  /// If an exception that will go no further stands for Ctrl-C, has it raised again, and says so.
  virtual bool raise_again(const std::exception& /*error*/) const { return false; }

  /// Whether the caller is one of several tasks that take turns on this thread.
  [[nodiscard]] virtual bool in_task() const { return false; }
  /// A weak pointer that each task has its own of, and hands on to the tasks that it starts.
  [[nodiscard]] virtual std::shared_ptr<Frame> task_frame() const { return nullptr; }
  virtual void set_task_frame(const std::shared_ptr<Frame>& /*frame*/) const {}

  /// The plain tensor that holds this process's part of a distributed one. Undefined for any other.
  [[nodiscard]] virtual at::Tensor local_part(const at::Tensor& /*tensor*/) const { return {}; }
  /// Calls `op`, an op on such tensors, and shows the hook the ops that it runs on their parts.
  virtual void show_local_ops(const std::function<void()>& op) const { op(); }

 protected:
  ~Host() = default;
};
/// It must never be destroyed.
HALFWATCH_API void set_host(const Host* host);

/// The name of the hook's dispatch key, for a runtime that dispatches some ops by itself.
HALFWATCH_API const char* hook_key();

/// Whether this thread's ops now reach a watch or a plan.
HALFWATCH_API bool hook_active();

/// If one of LibTorch's guards has switched the hook off, tells the watches and switches it on.
HALFWATCH_API void check_hook();

struct Name;
HALFWATCH_API std::shared_ptr<Name> module_name(std::string path);
/// Like Scope, but the name replaces the enclosing one.
HALFWATCH_API std::shared_ptr<Frame> enter_module(std::shared_ptr<Name> name);
/// Keeps ops from the thread's watches while the dispatch keys stay as they are, for a compiler
/// that traces under them.
HALFWATCH_API std::shared_ptr<Frame> enter_unheard();
HALFWATCH_API void leave(const std::shared_ptr<Frame>& frame) noexcept;

/// These two go to every watch on this thread.
HALFWATCH_API void declare_unobserved(std::string_view name, std::string_view reason);
HALFWATCH_API void declare_warning(const std::string& warning);

/// Call it before memory is resized outside the dispatcher, so that the watches on this thread can
/// copy what they still need of it.
HALFWATCH_API void before_resize(const c10::Storage& memory);

/// Throws what a reaction to a finding in a compiled kernel has thrown, if one has.
HALFWATCH_API void deliver_findings();

/// Does nothing once the watch has finished.
HALFWATCH_API void warn(Watch& watch, const std::string& warning);

/// Later watches get their CPU statistics as late as a GPU's, in batches of `batch`; 0 for at once.
HALFWATCH_API void delay_scans(int batch);

/// For tests. Without shortcuts, later watches replay, whole and at once, every op that shows an
/// Inf, a NaN, a zero or a subnormal or reads a suspect, and look inside every fp16 op.
HALFWATCH_API void use_shortcuts(bool enabled);

/// For tests. Later watches give every op that can have one a dense replay, however few its
/// suspects.
HALFWATCH_API void always_dense(bool enabled);

HALFWATCH_API void set_last_report(Report report);

}  // namespace halfwatch::detail
