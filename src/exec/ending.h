#pragma once

// However a watched process ends, a thread of ours writes its report first. The thread that ends it
// may be in a signal handler, where it can only wait.

#include "exec/protocol.h"

namespace halfwatch::detail::exec {

/// Takes over SIGINT, SIGTERM and SIGABRT. The program still sees and sets its own actions.
void catch_endings(const Loader& loader);
int programs_sigaction(int number, const struct sigaction* action, struct sigaction* old);

/// Starts the thread that calls `write_report` when the process ends. Once in each process, and so
/// again after a fork.
void await_ending(void (*write_report)(bool cut_short));

/// Returns once the report is written, or has taken too long. Safe in a signal handler.
void end_process(bool cut_short);
bool ended_by_signal();

/// While `busy`, this thread may hold the watch's lock, so SIGINT and SIGTERM wait until it is not.
class Busy {
 public:
  explicit Busy(bool busy);
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;
  ~Busy();

 private:
  bool before_;
};

}  // namespace halfwatch::detail::exec
