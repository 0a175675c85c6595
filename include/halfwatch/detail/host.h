#pragma once

// What the Python binding and the tests need beyond the public interface. Like everything in
// halfwatch::detail, it may change in any release.

#include <halfwatch/remedy.h>
#include <halfwatch/watch.h>

#include <functional>
#include <memory>
#include <string>

namespace halfwatch::detail {

/// The language runtime that the watched program is written in.
struct Host {
  /// "file:line" of the user's code on this thread, or empty.
  std::string (*source)() = nullptr;
  /// Calls `wait` with the runtime's global lock released, so that the two locks cannot deadlock.
  void (*unlocked)(const std::function<void()>& wait) = nullptr;
};
HALFWATCH_API void set_host(Host host);

/// The name of the hook's dispatch key, for a runtime that dispatches some ops by itself.
HALFWATCH_API const char* hook_key();

struct Name;
HALFWATCH_API std::shared_ptr<Name> module_name(std::string path);

/// Like Scope, but the path replaces the enclosing one.
HALFWATCH_API std::shared_ptr<Frame> enter_module(const std::shared_ptr<Name>& path);
HALFWATCH_API void leave(const std::shared_ptr<Frame>& frame) noexcept;

/// Declares unobserved work to every watch on this thread.
HALFWATCH_API void declare_unobserved(std::string_view name, std::string_view reason);

/// Later watches get their CPU statistics as late as a GPU's, in batches of `batch`; 0 for at once.
HALFWATCH_API void delay_scans(int batch);

/// For tests. Without shortcuts, later watches replay every suspect op whole and at once.
HALFWATCH_API void use_shortcuts(bool enabled);

HALFWATCH_API void set_last_report(Report report);

}  // namespace halfwatch::detail
