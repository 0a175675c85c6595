#pragma once

#include <halfwatch/detail/tensors.h>
#include <halfwatch/options.h>
#include <halfwatch/report.h>

#include <memory>
#include <source_location>
#include <string_view>
#include <type_traits>
#include <utility>

namespace halfwatch {

namespace detail {
class Session;
struct Frame;
struct Access;
}  // namespace detail

/// Watches the tensor ops of the thread that makes it, of the `std::thread`s that it starts, and of
/// the work that LibTorch hands from there to other threads, until it is finished or destroyed. Its
/// members may be called from any thread. Watches nest, and each sees all the ops of its own
/// lifetime.
class HALFWATCH_API Watch {
 public:
  /// Starts watching. `where` stands in for the line of an op that has no debug information.
  explicit Watch(Options options = {},
                 std::source_location where = std::source_location::current());
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  /// Finishes without throwing.
  ~Watch();

  /// Takes module paths and weight names from `model`, as Options::model does.
  void name_modules(const Modules& model);

  /// Checks memory that no watched op wrote, such as another runtime's output, as an op `name`.
  void record(std::string_view name, const at::Tensor& tensor);
  /// Checks raw host or device memory in the same way.
  void record(std::string_view name, const Buffer& buffer);

  /// Declares work that bypasses the dispatcher, so that the report is not ok.
  void unobserved(std::string_view name, std::string_view reason);

  /// Ends a step of a training run. Findings then say their step, and the report has a history.
  void step();

  /// Ends the watch and judges what is still open. The tensors that the program still holds are
  /// its results. A second call returns the same report, also after the first threw FindingError.
  Report finish();

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::Session> session_;
  std::shared_ptr<detail::Frame> frame_;
};

/// Names the ops of its lifetime on this thread. Nested scopes join with a dot.
class HALFWATCH_API Scope {
 public:
  /// Opens the scope. `where` stands in for the line of an op that has no debug information.
  explicit Scope(std::string_view name,
                 std::source_location where = std::source_location::current());
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  /// Closes the scope.
  ~Scope();

 private:
  std::shared_ptr<detail::Frame> frame_;
};

/// Adds the current thread's ops to another thread's watch, for as long as both last.
class HALFWATCH_API Attach {
 public:
  /// Joins `watch` on the thread that calls this.
  explicit Attach(const Watch& watch);
  Attach(const Attach&) = delete;
  Attach& operator=(const Attach&) = delete;
  /// Leaves the watch.
  ~Attach();

 private:
  std::shared_ptr<detail::Frame> frame_;
};

/// What a callable that returns void gives as its output.
struct Nothing {};

/// What a watched function returned, and the report on it. Unpack it with `auto [output, report]`.
template <class Output, class Verdict = Report>
struct Watched {
  Output output;   ///< The result of the function, untouched.
  Verdict report;  ///< The report; from a Monitor, an optional one.
};

namespace detail {

/// Tells the watch that these tensors leave it: a fault in them counts, whatever else read them.
HALFWATCH_API void mark_results(Watch& watch, const Result& result);

template <class Fn>
auto output_of(Fn& fn) {
  if constexpr (std::is_void_v<std::invoke_result_t<Fn&>>) {
    fn();
    return Nothing{};
  } else {
    return fn();
  }
}

template <class Fn>
auto output_under(Watch& watch, Fn& fn) {
  auto output = output_of(fn);
  mark_results(watch, result_of(output));
  return output;
}

/// Ends a watch that an exception has cut short, and keeps its report for last_report().
HALFWATCH_API void finish_interrupted(Watch& watch) noexcept;

template <class Fn>
auto run_under(Watch& watch, Fn& fn) {
  try {
    auto output = output_under(watch, fn);
    return Watched<decltype(output)>{std::move(output), watch.finish()};
  } catch (...) {
    finish_interrupted(watch);
    throw;
  }
}

}  // namespace detail

/// The report of the last `run`, `compare` or `forecast` on this thread that an exception ended, or
/// an empty one if there is none.
HALFWATCH_API Report last_report();

/// Calls `fn` under a watch: `auto [output, report] = halfwatch::run(fn);`
///
/// A fault in the tensors that `fn` returns always counts. An exception passes through.
template <class Fn>
auto run(Fn&& fn, Options options = {},
         std::source_location where = std::source_location::current()) {
  Watch watch(std::move(options), where);
  return detail::run_under(watch, fn);
}

}  // namespace halfwatch
