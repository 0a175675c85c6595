// libhalfwatch_preload.so. It is loaded into every process below `halfwatch exec`, shells too, so
// it needs only the C library, and does nothing in a process that has no LibTorch.

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <charconv>
#include <climits>
#include <cstdlib>
#include <cstring>
#include <ctime>

#include "exec/protocol.h"
#include "torch_private/version.h"

#define INTERPOSED extern "C" __attribute__((visibility("default")))

namespace halfwatch::detail::exec {
namespace {

using Main = int (*)(int, char**, char**);
using Routine = void* (*)(void*);
using Text = std::array<char, PATH_MAX>;

constexpr int kLongestWaitForMainMs = 5000;

Text folder;
std::atomic<bool> decided{false};
std::atomic<const Watcher*> watcher{nullptr};
bool had_torch = false;
Main programs_main = nullptr;

/// The C library's function, looked up ahead of time where a signal handler may call it.
template <class Fn>
class Next {
 public:
  constexpr explicit Next(const char* name) : name_(name) {}
  Fn* get() {
    if (fn_ == nullptr) fn_ = reinterpret_cast<Fn*>(dlsym(RTLD_NEXT, name_));
    return fn_;
  }

 private:
  const char* name_;
  std::atomic<Fn*> fn_{nullptr};
};

Next<int(pthread_t*, const pthread_attr_t*, Routine, void*) noexcept> next_pthread_create(
    "pthread_create");
Next<int(int, const struct sigaction*, struct sigaction*)> next_sigaction("sigaction");
Next<sighandler_t(int, sighandler_t)> next_signal("signal");
Next<void(int)> next_exit("exit");
Next<void(int)> next_quick_exit("quick_exit");
Next<void(int)> next_bare_exit("_exit");

void mark(const char* suffix, const char* text) {
  constexpr size_t kDigits = 20;
  if (folder[0] == 0) return;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  std::array<char, sizeof(Text) + 4 * kDigits> path{};
  char* end = stpcpy(stpcpy(path.data(), folder.data()), "/");
  end = stpcpy(std::to_chars(end, end + kDigits, getpid()).ptr, "-");
  stpcpy(std::to_chars(end, end + kDigits, now.tv_sec * 1'000'000'000 + now.tv_nsec).ptr, suffix);
  const int file = open(path.data(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) return;
  [[maybe_unused]] const ssize_t written = write(file, text, strlen(text));
  close(file);
}

void refuse(const char* why) {
  Text text;
  std::snprintf(text.data(), text.size(), "%s: %s", program_invocation_short_name, why);
  mark(kRefused, text.data());
}

/// The path of the loaded libtorch_cpu, or null.
const char* find_torch() {
  const char* path = nullptr;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t /*size*/, void* found) {
        if (strstr(info->dlpi_name, "/libtorch_cpu.so") == nullptr) return 0;
        *static_cast<const char**>(found) = info->dlpi_name;
        return 1;
      },
      static_cast<void*>(&path));
  return path;
}

// NOLINTBEGIN(concurrency-mt-unsafe): main has not begun
const Watcher* load_watcher() {
  const char* variable = getenv(kFolderVariable);
  if (variable == nullptr) return nullptr;
  std::snprintf(folder.data(), folder.size(), "%s", variable);
  had_torch = find_torch() != nullptr;
  if (!had_torch) return nullptr;
  auto* const version =
      reinterpret_cast<uint64_t (*)()>(dlsym(RTLD_DEFAULT, "aoti_torch_abi_version"));
  if (const auto wrong = wrong_torch_version(version != nullptr ? version() : 0); wrong[0] != 0) {
    // A server's user should not have to wait for its end to learn this.
    dprintf(STDERR_FILENO, "halfwatch: going on unwatched: %s\n", wrong.data());
    return refuse(wrong.data()), nullptr;
  }
  void* library = dlopen("libhalfwatch.so", RTLD_NOW | RTLD_LOCAL);
  const auto start = reinterpret_cast<Start>(library != nullptr ? dlsym(library, kStart) : nullptr);
  if (start == nullptr) return refuse(dlerror()), nullptr;
  static const Loader loader{folder.data(), mark, next_pthread_create.get(), next_sigaction.get()};
  return start(&loader);
}
// NOLINTEND(concurrency-mt-unsafe)

void end() {
  if (const Watcher* watching = watcher) return watching->end();
}

void end_normally() {
  static std::atomic<bool> ended{false};
  end();
  if (ended.exchange(true) || had_torch || find_torch() == nullptr) return;
  refuse(
      "it loaded LibTorch only after it had started; add libtorch.so to LD_PRELOAD, or for Python "
      "use: python -m halfwatch");
}

int watched_main(int argc, char** argv, char** environment) {
  // For the C library's own calls of exit(), as in err().
  if (watcher != nullptr) atexit(end);
  const int status = programs_main(argc, argv, environment);
  end_normally();
  return status;
}

struct NewThread {
  Routine routine;
  void* argument;
  void* expected;
};

void* run_thread(void* data) {
  const NewThread thread = *static_cast<NewThread*>(data);
  free(data);
  // A library's constructor may start a pool before LibTorch is ready to be watched.
  for (int waited = 0; !decided && waited < kLongestWaitForMainMs; ++waited) usleep(1000);
  if (const Watcher* watching = watcher) watching->attach_thread(thread.expected);
  if (!decided) {
    const char* variable = getenv(kFolderVariable);  // NOLINT(concurrency-mt-unsafe)
    std::snprintf(folder.data(), folder.size(), "%s", variable != nullptr ? variable : "");
    mark(kRefused, "a thread that a library started long before main was not watched");
  }
  return thread.routine(thread.argument);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
INTERPOSED int __libc_start_main(Main main, int argc, char** argv, void (*init)(), void (*fini)(),
                                 void (*loader_fini)(), void* stack_end) {
  const int old_errno = errno;
  next_sigaction.get(), next_signal.get(), next_exit.get(), next_bare_exit.get();
  next_quick_exit.get();
  watcher = load_watcher();
  decided = true;
  programs_main = main;
  errno = old_errno;
  return Next<decltype(__libc_start_main)>("__libc_start_main")
      .get()(watched_main, argc, argv, init, fini, loader_fini, stack_end);
}

INTERPOSED int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, Routine routine,
                              void* argument) noexcept {
  const Watcher* watching = watcher;
  if (watching == nullptr && (decided || find_torch() == nullptr))
    return next_pthread_create.get()(thread, attributes, routine, argument);
  auto* data = static_cast<NewThread*>(malloc(sizeof(NewThread)));
  if (data == nullptr) return EAGAIN;
  *data = {routine, argument, watching != nullptr ? watching->expect_thread() : nullptr};
  const int error = next_pthread_create.get()(thread, attributes, run_thread, data);
  if (error == 0) return 0;
  if (watching != nullptr) watching->forget_thread(data->expected);
  free(data);
  return error;
}

INTERPOSED int sigaction(int number, const struct sigaction* action,
                         struct sigaction* old) noexcept {
  const Watcher* watching = watcher;
  return (watching != nullptr ? watching->sigaction : next_sigaction.get())(number, action, old);
}

INTERPOSED sighandler_t signal(int number, sighandler_t handler) noexcept {
  const Watcher* watching = watcher;
  if (watching == nullptr) return next_signal.get()(number, handler);
  struct sigaction action{};
  struct sigaction old{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  return watching->sigaction(number, &action, &old) == 0 ? old.sa_handler : SIG_ERR;
}

// The verdict needs LibTorch whole, so it comes before any destructor.
INTERPOSED void exit(int status) noexcept {
  end_normally();
  next_exit.get()(status);
  __builtin_unreachable();
}

INTERPOSED void quick_exit(int status) noexcept {
  end();
  next_quick_exit.get()(status);
  __builtin_unreachable();
}

INTERPOSED void _exit(int status) {
  end();
  next_bare_exit.get()(status);
  __builtin_unreachable();
}

INTERPOSED void _Exit(int status) noexcept { _exit(status); }
// NOLINTEND(bugprone-reserved-identifier)

}  // namespace halfwatch::detail::exec
