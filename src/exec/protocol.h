#pragma once

// What the three parts of `halfwatch exec` agree on: the command, the small library that it
// preloads into every process below it, and libhalfwatch, which that loads where LibTorch is.

#include <pthread.h>

#include <csignal>

namespace halfwatch::detail::exec {

/// Names a folder of the command's. Each process leaves files there, as "<pid>-<time><suffix>".
inline constexpr const char* kFolderVariable = "HALFWATCH_EXEC";
inline constexpr const char* kOptionsFile = "options.cbor";

inline constexpr const char* kLinked = ".linked";    // it has the right LibTorch
inline constexpr const char* kRefused = ".refused";  // it is not watched; the text says why
inline constexpr const char* kRunning = ".running";  // it has run ops, and owes a report
inline constexpr const char* kReport = ".json";
inline constexpr const char* kWarning = ".warning";

/// The value with which the command passes a signal on.
inline constexpr int kForwarded = 0x68616c66;

/// From the preloaded library.
struct Loader {
  const char* folder;
  /// Leaves a file. Safe in a signal handler.
  void (*mark)(const char* suffix, const char* text);
  // The C library's own functions.
  decltype(&::pthread_create) pthread_create;
  int (*sigaction)(int, const struct sigaction*, struct sigaction*);
};

/// From libhalfwatch. None of these throws.
struct Watcher {
  /// On a thread that is about to start another. The result goes to one of the next two.
  void* (*expect_thread)();
  /// On the new thread, which may pass null if it was started before there was a watcher.
  void (*attach_thread)(void* expected);
  void (*forget_thread)(void* expected);
  int (*sigaction)(int, const struct sigaction*, struct sigaction*);
  /// The process is about to exit. Safe in a signal handler.
  void (*end)();
};

/// Attaches the main thread. Returns null, and marks the process as refused, if that fails.
using Start = const Watcher* (*)(const Loader*);
inline constexpr const char* kStart = "halfwatch_watch_process";

}  // namespace halfwatch::detail::exec
