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

  /// "file:line" of the user's frames on this thread, innermost first, and then null. If a
  /// library's frames would take all the places, the program's own has the last. On a GPU it is
  /// called at every op.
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

  /// The tensors in which a wrapper subclass keeps its values.
  [[nodiscard]] virtual Tensors inner_tensors(const at::Tensor& /*wrapper*/) const { return {}; }
  /// Calls `op`, an op on such wrappers, and shows the hook the plain ops that they run. Returns
  /// false, and does not call it, where that cannot be done.
  virtual bool show_plain_ops(const std::function<void()>& /*op*/) const { return false; }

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
/// Of an ONNX node, whose `op` is such as "Pow".
HALFWATCH_API std::shared_ptr<Name> node_name(std::string node, std::string_view op);
/// Like Scope, but the name replaces the enclosing one.
HALFWATCH_API std::shared_ptr<Frame> enter_module(std::shared_ptr<Name> name);
/// Keeps ops from the thread's watches while the dispatch keys stay as they are, for a compiler
/// that traces under them.
HALFWATCH_API std::shared_ptr<Frame> enter_unheard();
/// Keeps the running task's ops from the watches of other tasks, and theirs from those that it
/// starts.
HALFWATCH_API std::shared_ptr<Frame> enter_apart();
HALFWATCH_API void leave(const std::shared_ptr<Frame>& frame) noexcept;

/// This thread's watches, plans and scope, for work that it hands to another. Null if it has none.
HALFWATCH_API std::shared_ptr<Frame> hand_over();
/// Whether any of them is still open, and whether this thread lacks one that is.
HALFWATCH_API bool is_open(const Frame& handed);
HALFWATCH_API bool is_new_here(const Frame& handed);
/// Joins them, on the thread that does the work.
HALFWATCH_API std::shared_ptr<Frame> take_over(const Frame& handed);

/// It grows with each op that reaches the hook.
HALFWATCH_API uint64_t ops_on_this_thread();
/// Whether this thread's ops now reach that watch.
HALFWATCH_API bool hears_this_thread(const Watch& watch);
/// Whether an op under that watch has written the tensor's memory.
HALFWATCH_API bool has_written(Watch& watch, const at::Tensor& tensor);
/// Drops the watch's weak reference to the tensor, which torch refuses to swap while it has one.
HALFWATCH_API void forget(Watch& watch, const at::Tensor& tensor);
/// The program was stopped in the middle of its work, so the tensors that it holds are no results.
HALFWATCH_API void cut_short(Watch& watch);

/// Like Watch::step, for a caller that counts the steps itself.
HALFWATCH_API void set_step(Watch& watch, int64_t step);
/// An optimizer begins its step. `epsilon` may be 0. `weights` are those that it is known to update
/// in place, with nothing kept of what rounding takes off.
HALFWATCH_API void begin_update(Watch& watch, const std::string& optimizer, double epsilon,
                                const Tensors& weights);
/// With `skipped`, it has left the weights alone on purpose.
HALFWATCH_API void end_update(Watch& watch, bool skipped);

/// The program reads this tensor on the host, which makes it a result for the thread's watches.
HALFWATCH_API void taken_out(const at::Tensor& tensor);

/// These two go to every watch on this thread.
HALFWATCH_API void declare_unobserved(std::string_view name, std::string_view reason);
HALFWATCH_API void declare_warning(const std::string& warning);

/// Call it before memory is resized outside the dispatcher, so that the watches on this thread can
/// copy what they still need of it.
HALFWATCH_API void before_resize(const c10::Storage& memory);

/// Throws what a reaction to a finding in a compiled kernel has thrown, if one has.
HALFWATCH_API void deliver_findings();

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
