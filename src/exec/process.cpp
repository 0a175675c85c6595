// One watch over all the threads of a process that was not built for it.

#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <unistd.h>

#include "core/files.h"
#include "exec/ending.h"
#include "exec/stored_options.h"
#include "sources/frames.h"
#include "watch/session.h"

namespace halfwatch::detail::exec {
namespace {

/// Whether a thread is in an op, and any parallel region is therefore that op's own.
using InOp = std::shared_ptr<std::atomic<bool>>;

std::atomic<int> threads_alive{0};
std::atomic<int> threads_with_ops{0};

/// Freed by a pthread key, whose destructor also runs when the main thread calls pthread_exit.
struct Thread {
  InOp in_op = std::make_shared<std::atomic<bool>>(false);
  InOp starter;  // OpenMP gives each thread a pool of its own, which that thread starts
  bool has_run_ops = false;
};
thread_local Thread* this_thread = nullptr;
pthread_key_t thread_key;

/// What a kernel calls on its workers is no op of the program's. It may even be a replay's, whose
/// thread holds the watch's lock.
bool runs_the_program() {
  const Thread* thread = this_thread;
  return thread != nullptr && !(at::in_parallel_region() && thread->starter && *thread->starter);
}

/// Lasts while this thread is in one of the program's ops.
class Running {
 public:
  Running() {
    if (!std::exchange(thread_.has_run_ops, true)) ++threads_with_ops;
    *thread_.in_op = before_ || !at::in_parallel_region();
  }
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running() { *thread_.in_op = before_; }

 private:
  Thread& thread_ = *this_thread;
  bool before_ = *thread_.in_op;
};

class ProcessWatch final : public Listener {
 public:
  explicit ProcessWatch(const Loader& loader)
      : loader_(loader),
        folder_(loader.folder),
        options_(load_options(read_file(folder_ / kOptionsFile, kLargestJson))) {
    nested = options_.nested;
    follows_tensors = true;
  }

  void handle(Call& call, Proceed proceed) override {
    if (!runs_the_program()) return proceed();
    const Running running;
    const Busy busy(true);
    const auto run_op = [&] {
      const Busy idle(false);
      proceed();
    };
    if (Session* session = open_session()) return session->handle(call, run_op);
    run_op();
  }

  std::unique_ptr<Underway> begin(Call& call) override {
    struct Kernel final : Underway {
      void end(const Call& call) override {
        const Busy busy(true);
        if (watched) watched->end(call);
      }

      Running running;
      std::unique_ptr<Underway> watched;
    };
    if (!runs_the_program()) return nullptr;
    auto kernel = std::make_unique<Kernel>();
    const Busy busy(true);
    if (Session* session = open_session()) kernel->watched = session->begin(call);
    return kernel;
  }

  void ran(Call& call, Proceed make_views) override {
    if (!runs_the_program()) return;
    const Busy busy(true);
    if (Session* session = session_) session->ran(call, make_views);
  }

  void released(const at::Tensor& buffer) override {
    if (!runs_the_program()) return;
    const Running running;
    const Busy busy(true);
    if (Session* session = session_) session->released(buffer);
  }

  void viewed(const at::Tensor& operand, const at::Tensor& view) override {
    Session* session = session_;
    if (session == nullptr || !session->follows_tensors || !runs_the_program()) return;
    const Busy busy(true);
    session->viewed(operand, view);
  }

  void unobserved(std::string_view name, std::string_view reason) override {
    const Busy busy(true);
    if (Session* session = session_ != nullptr ? session_.load() : start())
      session->unobserved(name, reason);
  }

  void write_report(bool cut_short) noexcept {
    try {
      session_.load()->stopped = cut_short;
      session_.load()->finish().save(stem_ + kReport);
    } catch (const std::exception& error) {
      loader_.mark(kWarning, error.what());
    }
  }

  /// In a forked child, which starts afresh at its first op.
  void reset() {
    std::construct_at(&starting_);
    session_ = nullptr;
    failed_ = late_ = false;
  }

 private:
  /// Only a process that runs ops gets a watch and a thread, and owes a report.
  Session* start();

  Session* open_session() {
    Session* session = session_ != nullptr ? session_.load() : start();
    if (session == nullptr || !session->closed) return session;
    if (!ended_by_signal() && !late_.exchange(true))
      loader_.mark(kRefused, "ops ran while the program was exiting, and were not watched");
    return nullptr;
  }

  const Loader& loader_;
  const std::filesystem::path folder_;
  const Options options_;
  std::mutex starting_;
  std::atomic<Session*> session_{nullptr};  // never freed: threads run ops until the very end
  std::string stem_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> late_{false};
};

const std::shared_ptr<ProcessWatch>* watch = nullptr;

Session* ProcessWatch::start() {
  if (failed_) return nullptr;
  try {
    auto session = std::make_unique<Session>(options_);  // may wait for the dynamic loader
    const std::scoped_lock lock(starting_);
    if (session_ != nullptr) return session_;
    stem_ = folder_ / fmt::format("{}-{}", getpid(),
                                  std::chrono::steady_clock::now().time_since_epoch().count());
    write_file(stem_ + kRunning, program_invocation_short_name);
    session_ = session.release();
    await_ending([](bool cut_short) {
      static Thread writer;  // its scans and replays may start workers too
      *writer.in_op = true;
      this_thread = &writer;
      (*watch)->write_report(cut_short);
    });
  } catch (const std::exception& error) {
    failed_ = true;
    loader_.mark(kRefused, error.what());
  }
  return session_;
}

void end() {
  const bool own_ops = this_thread != nullptr && this_thread->has_run_ops;
  end_process(/*cut_short=*/ended_by_signal() || threads_with_ops > (own_ops ? 1 : 0));
}

void forget_thread(void* expected) {
  const std::unique_ptr<Thread> thread(static_cast<Thread*>(expected));
  if (!thread) return;
  if (thread.get() == this_thread) this_thread = nullptr;
  if (thread->has_run_ops) --threads_with_ops;
  // Our own thread must not keep the process alive.
  if (--threads_alive == 0) end();
}

void* expect_thread() {
  try {
    auto* thread = new Thread{.starter = this_thread != nullptr ? this_thread->in_op : nullptr};
    ++threads_alive;
    return thread;
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void attach_thread(void* expected) {
  const Busy busy(true);
  this_thread = static_cast<Thread*>(expected != nullptr ? expected : expect_thread());
  pthread_setspecific(thread_key, this_thread);
  enter_listener(*watch);
}

void after_fork() {
  threads_alive = 1;
  threads_with_ops = 0;
  if (this_thread != nullptr) this_thread->has_run_ops = false;
  (*watch)->reset();
}

}  // namespace

extern "C" HALFWATCH_API const Watcher* halfwatch_watch_process(const Loader* loader) {
  static constexpr Watcher kWatcher{expect_thread, attach_thread, forget_thread, programs_sigaction,
                                    end};
  try {
    Packages::search();  // a package's kernels may be all that the program runs
    watch = new std::shared_ptr(std::make_shared<ProcessWatch>(*loader));
    pthread_key_create(&thread_key, forget_thread);
    attach_thread(nullptr);
  } catch (const std::exception& error) {
    loader->mark(kRefused, error.what());
    return nullptr;
  }
  pthread_atfork(nullptr, nullptr, after_fork);
  catch_endings(*loader);
  loader->mark(kLinked, "");
  return &kWatcher;
}

}  // namespace halfwatch::detail::exec
