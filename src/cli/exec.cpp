// The command's side of `halfwatch exec`. src/exec has the program's.

#include "cli/exec.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <halfwatch/watch.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "cli/children.h"
#include "core/files.h"
#include "exec/protocol.h"
#include "exec/stored_options.h"

namespace halfwatch::cli {
namespace {

namespace fs = std::filesystem;
namespace exec = detail::exec;

constexpr const char* kPreloaded = "libhalfwatch_preload.so";
/// For a process that the signal reached too, and whose shell died of it at once.
constexpr std::chrono::seconds kLongestWaitForOthers(10);
/// A signal to the group reaches the program directly too. That one must come first: two at once
/// go to two threads, and the program's handler could run on a worker while main goes on.
constexpr std::chrono::milliseconds kWaitBeforePassingOn(200);

std::string error_text(int code) { return std::generic_category().message(code); }

/// Where the processes leave their reports.
class Folder {
 public:
  Folder() {
    std::string name = fs::absolute(fs::temp_directory_path()) / "halfwatch-XXXXXX";
    if (mkdtemp(name.data()) == nullptr)
      throw Error(fmt::format("{}: cannot make it: {}", name, error_text(errno)));
    path = name;
  }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path;
};

fs::path library_to_preload(const Folder& folder) {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&last_report), &library);
  fs::path place = fs::canonical(library.dli_fname).parent_path();
  if (!fs::exists(place / kPreloaded))
    throw Error(
        fmt::format("{} is missing; install halfwatch again", (place / kPreloaded).string()));
  if (place.string().find_first_of(" :") != std::string::npos) {  // LD_PRELOAD splits at these
    fs::create_directory_symlink(place, folder.path / "lib");
    place = folder.path / "lib";
  }
  return place / kPreloaded;
}

// NOLINTBEGIN(concurrency-mt-unsafe): the command has one thread
void prepend(const char* variable, const std::string& value) {
  const char* old = std::getenv(variable);
  setenv(variable, (old != nullptr && *old != 0 ? value + ":" + old : value).c_str(), 1);
}

void prepare_environment(const Folder& folder) {
  setenv(exec::kFolderVariable, folder.path.c_str(), 1);
  prepend("LD_PRELOAD", library_to_preload(folder));
  prepend("ASAN_OPTIONS", "verify_asan_link_order=0");  // or a sanitized program refuses to start
}
// NOLINTEND(concurrency-mt-unsafe)

/// Returns the status from waitpid. The signals stay blocked, so that none cuts the report short.
int run_to_its_end(std::vector<std::string> command) {
  sigset_t taken;
  sigset_t before;
  sigemptyset(&taken);
  for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2})
    sigaddset(&taken, number);
  pthread_sigmask(SIG_BLOCK, &taken, &before);
  signal(SIGCHLD, SIG_DFL);

  std::vector<char*> arguments(command.size() + 1);
  std::ranges::transform(command, arguments.begin(), [](std::string& one) { return one.data(); });
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &before);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments[0], nullptr, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  if (error != 0) throw Error(fmt::format("{}: cannot run it: {}", command[0], error_text(error)));

  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    siginfo_t info{};
    const int number = sigwaitinfo(&taken, &info);
    // A terminal sends its signals to the program as well.
    if (number <= 0 || number == SIGCHLD || info.si_code == SI_KERNEL) continue;
    if (number == SIGINT || number == SIGTERM) std::this_thread::sleep_for(kWaitBeforePassingOn);
    sigqueue(child, number, {.sival_int = exec::kForwarded});
  }
  return status;
}

}  // namespace

Execution execute(const std::vector<std::string>& command, Options options) {
  const Report idle = Watch(options).finish();  // refuses bad options before the program starts
  if (!options.capture_dir.empty()) options.capture_dir = fs::absolute(options.capture_dir);
  const Folder folder;
  detail::write_file(folder.path / exec::kOptionsFile, exec::store_options(options));
  prepare_environment(folder);
  const int status = run_to_its_end(command);

  Execution execution;
  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  const int code = signal != 0 ? 128 + signal : WEXITSTATUS(status);
  if (code != 0 && signal != SIGINT && signal != SIGTERM) execution.failure = code;
  const auto deadline = std::chrono::steady_clock::now() + kLongestWaitForOthers;
  while (signal != 0 && std::ranges::any_of(owing(folder.path), is_alive) &&
         std::chrono::steady_clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(20));

  const std::vector<fs::path> refused = files_in(folder.path, exec::kRefused);
  if (!files_in(folder.path, exec::kLinked).empty()) {
    execution.report = with_children(idle, folder.path);
  } else if (!refused.empty()) {
    execution.why_unwatched = text_of(refused[0]);
  } else {
    execution.why_unwatched =
        fmt::format("{} is not linked with LibTorch's shared libraries, and ran no program that is",
                    command[0]);
  }
  return execution;
}

}  // namespace halfwatch::cli
