// What must happen although a signal has come. Python acts on one between any two instructions of
// its own code, and on none while its main thread is in a long call.

#include "signals.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <ctime>
#include <optional>

namespace py = pybind11;

namespace halfwatch::python {
namespace {

/// Calls `self._close()`, which can be called again, until no interrupt cuts it short. Returns the
/// first that did.
std::optional<py::error_already_set> close_for_sure(const py::object& self) {
  constexpr int kMostTries = 16;
  std::optional<py::error_already_set> first;
  for (int tries = 0; tries < kMostTries; ++tries) {
    try {
      self.attr("_close")();
      break;
    } catch (const py::error_already_set& error) {
      if (!first) first.emplace(error);
    }
  }
  return first;
}

py::object as_method(const py::cpp_function& function) {
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(function.ptr()));
}

py::object entering(const py::object& enter) {
  return as_method(py::cpp_function([enter](const py::object& self) {
    try {
      return enter(self);
    } catch (const py::error_already_set&) {
      close_for_sure(self);
      throw;
    }
  }));
}

py::object leaving(const py::object& exit) {
  return as_method(py::cpp_function([exit](const py::object& self, const py::args& raised) {
    std::optional<py::error_already_set> failure;
    // Else it would be raised as `exit` begins, after Ctrl-C in a block's last op.
    if (PyErr_CheckSignals() != 0) failure.emplace();
    try {
      failure ? exit(self, failure->type(), failure->value(), py::none()) : exit(self, *raised);
    } catch (const py::error_already_set& error) {
      failure.emplace(error);
    }
    if (const auto interrupt = close_for_sure(self)) failure.emplace(*interrupt);
    if (failure) throw py::error_already_set(*failure);
  }));
}

constexpr int kLongestWaitForPythonSeconds = 3;  // a long call may hold its lock
constexpr int kLongestReportSeconds = 20;
std::atomic<int> termination_pipe{-1};
std::atomic<pid_t> awaiting{0};
std::atomic<pid_t> terminated{0};
timer_t deadline{};

/// The handler is reset as it is entered, so a second SIGTERM, or the timer's, ends the process.
void on_termination(int number) {
  const int old_errno = errno;
  terminated = getpid();
  const itimerspec wait{{}, {kLongestWaitForPythonSeconds, 0}};
  if (awaiting != getpid() || timer_settime(deadline, 0, &wait, nullptr) != 0 ||
      write(termination_pipe, "T", 1) != 1)
    raise(number);
  errno = old_errno;
}

/// Unless the program has a handler, SIGTERM writes a byte to `pipe` and takes effect later. Python
/// is not told, so to the program the signal still has its default action.
void announce_termination(int pipe) {
  struct sigaction action{};
  sigaction(SIGTERM, nullptr, &action);
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGTERM;
  if (terminated == getpid() ||
      (action.sa_handler != SIG_DFL && action.sa_handler != on_termination) ||
      (awaiting != getpid() && timer_create(CLOCK_MONOTONIC, &event, &deadline) != 0))
    return;
  termination_pipe = pipe;
  awaiting = getpid();
  action.sa_handler = on_termination;
  action.sa_flags = static_cast<int>(SA_RESTART | SA_RESETHAND);
  sigaction(SIGTERM, &action, nullptr);
}

void take_time_to_report() {
  const itimerspec wait{{}, {kLongestReportSeconds, 0}};
  if (terminated == getpid()) timer_settime(deadline, 0, &wait, nullptr);
}

/// Returns whether a SIGTERM is waiting to take effect.
bool stop_announcing_termination() {
  struct sigaction action{};
  sigaction(SIGTERM, nullptr, &action);
  if (action.sa_handler == on_termination) signal(SIGTERM, SIG_DFL);
  return terminated == getpid();
}

}  // namespace

void bind_signals(py::module_& module) {
  module.def("entering", entering);
  module.def("leaving", leaving);
  module.def("announce_termination", announce_termination);
  module.def("take_time_to_report", take_time_to_report);
  module.def("stop_announcing_termination", stop_announcing_termination);
}

}  // namespace halfwatch::python
