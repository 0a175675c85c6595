#include "exec/ending.h"

#include <halfwatch/error.h>
#include <semaphore.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <ctime>
#include <utility>

namespace halfwatch::detail::exec {
namespace {

/// Reading a large program's debug information takes seconds. After this, it ends with no report.
constexpr int kLongestReportSeconds = 60;
/// A signal may have stopped its thread inside malloc, whose lock the report needs. After this the
/// thread goes on, until the report is written and the signal takes effect.
constexpr int kLongestStopSeconds = 3;

struct Action {
  int number;
  struct sigaction programs{};
  std::atomic<int64_t> last_ms{0};  // when it last came; negated if that was from the command
};
std::array<Action, 3> actions{{{SIGINT}, {SIGTERM}, {SIGABRT}}};
const Loader* loader = nullptr;

// A child of vfork shares all this, and is told apart by its pid.
std::atomic<pid_t> process{0};
std::atomic<pid_t> awaiting{0};
void (*report_writer)(bool) = nullptr;
sem_t asked;
std::atomic<bool> was_cut_short{false};
std::atomic<bool> written{false};
std::atomic<int> fatal_signal{0};
std::atomic<bool> signalled{false};

// A thread's first use of these may allocate, so each makes a Busy when it is attached.
thread_local std::atomic<bool> busy_now{false};
thread_local std::atomic<int> deferred{0};

Action* action_for(int number) {
  for (Action& action : actions) {
    if (action.number == number) return &action;
  }
  return nullptr;
}

void restore_default(int number) {
  struct sigaction action{};
  action.sa_handler = SIG_DFL;
  loader->sigaction(number, &action, nullptr);
}

void set_busy(bool busy) {
  busy_now = busy;
  if (busy || deferred == 0) return;
  const int numbers = deferred.exchange(0);
  for (const Action& action : actions) {
    if ((numbers & 1 << action.number) != 0) raise(action.number);
  }
}

/// Returns whether there is nothing left to wait for.
bool ask_for_report(bool cut_short, int seconds) {
  if (awaiting != getpid() || busy_now) return true;
  if (cut_short) was_cut_short = true;
  sem_post(&asked);
  const timespec pause{0, 1'000'000};
  for (int waited = 0; !written && waited < 1000 * seconds; ++waited) nanosleep(&pause, nullptr);
  return written;
}

/// A signal to the process group comes twice: directly, and from the command. Many programs take a
/// second one as an order to give up their clean-up.
bool is_echo(Action& action, const siginfo_t& info) {
  constexpr int64_t kLongestEchoMs = 1000;
  const bool forwarded = info.si_code == SI_QUEUE && info.si_value.sival_int == kForwarded;
  if (!forwarded && info.si_code != SI_USER) return false;
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  const int64_t now = time.tv_sec * 1000 + time.tv_nsec / 1'000'000;
  const int64_t mark = forwarded ? -now : now;
  const int64_t last = action.last_ms.exchange(mark);
  const bool echo = last != 0 && (last < 0) != forwarded && now - std::abs(last) < kLongestEchoMs;
  if (echo) action.last_ms = 0;
  return echo;
}

void on_signal(int number, siginfo_t* info, void* context) {
  if (info->si_pid != getpid() && is_echo(*action_for(number), *info)) return;
  if (busy_now && number != SIGABRT) {
    deferred |= 1 << number;
    return;
  }
  signalled = true;
  struct sigaction& programs = action_for(number)->programs;
  const struct sigaction action = programs;
  if (action.sa_handler != SIG_DFL) {
    if ((action.sa_flags & SA_RESETHAND) != 0) programs.sa_handler = SIG_DFL;
    if ((action.sa_flags & SA_SIGINFO) != 0) return action.sa_sigaction(number, info, context);
    if (action.sa_handler != SIG_IGN) action.sa_handler(number);
    // abort() ends the process if its handler returns.
    if (number == SIGABRT && info->si_pid == getpid()) end_process(/*cut_short=*/true);
    return;
  }
  const int old_errno = errno;
  const bool aborts = number == SIGABRT;
  if (!aborts && awaiting == getpid()) fatal_signal = number;
  if (ask_for_report(true, aborts ? kLongestReportSeconds : kLongestStopSeconds) || aborts) {
    restore_default(number);
    raise(number);
  }
  errno = old_errno;
}

int install(int number, struct sigaction action) {
  if (action.sa_handler != SIG_IGN) {
    if (action.sa_handler == SIG_DFL) action.sa_flags = SA_RESTART;
    action.sa_flags = static_cast<int>((action.sa_flags | SA_SIGINFO) & ~SA_RESETHAND);
    action.sa_sigaction = on_signal;
  }
  return loader->sigaction(number, &action, nullptr);
}

/// A process that was told to stop must do so, whatever becomes of its report.
void set_deadline() {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGKILL;
  timer_t timer{};
  const itimerspec deadline{{}, {kLongestReportSeconds, 0}};
  if (timer_create(CLOCK_MONOTONIC, &event, &timer) == 0)
    timer_settime(timer, 0, &deadline, nullptr);
}

void* write_when_asked(void* /*unused*/) {
  while (sem_wait(&asked) != 0) {
  }
  if (fatal_signal != 0) set_deadline();
  report_writer(was_cut_short);
  written = true;
  if (const int number = fatal_signal) {
    restore_default(number);
    kill(getpid(), number);
  }
  return nullptr;
}

}  // namespace

void catch_endings(const Loader& from) {
  loader = &from;
  process = getpid();
  pthread_atfork(nullptr, nullptr, [] { process = getpid(); });
  for (Action& action : actions) {
    loader->sigaction(action.number, nullptr, &action.programs);
    install(action.number, action.programs);
  }
}

int programs_sigaction(int number, const struct sigaction* action, struct sigaction* old) {
  Action* caught = action_for(number);
  if (caught == nullptr || process != getpid()) return loader->sigaction(number, action, old);
  const struct sigaction before = caught->programs;
  if (action != nullptr) {
    caught->programs = *action;
    if (install(number, *action) != 0) return -1;
  }
  if (old != nullptr) *old = before;
  return 0;
}

void await_ending(void (*write_report)(bool cut_short)) {
  report_writer = write_report;
  sem_init(&asked, 0, 0);
  was_cut_short = written = signalled = false;
  fatal_signal = 0;
  // The new thread inherits this mask, and so takes none of the program's signals.
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t thread{};
  const int error = loader->pthread_create(&thread, nullptr, write_when_asked, nullptr);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (error != 0) throw Error("cannot start a thread");
  pthread_detach(thread);
  awaiting = getpid();
}

void end_process(bool cut_short) { ask_for_report(cut_short, kLongestReportSeconds); }

bool ended_by_signal() { return signalled; }

Busy::Busy(bool busy) : before_(busy_now) { set_busy(busy); }

Busy::~Busy() { set_busy(before_); }

}  // namespace halfwatch::detail::exec
