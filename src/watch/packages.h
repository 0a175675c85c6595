#pragma once

// AOTInductor packages are shared libraries whose kernels bypass the dispatcher, except for a few
// stray calls that must not pass for the model's work.

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace halfwatch::detail {

inline constexpr const char* kPackage = "AOTInductor package";
inline constexpr const char* kInsidePackage =
    "it has no probes, and compiled kernels bypass the dispatcher; build it with "
    "halfwatch.compile_package, or: halfwatch compile model.pt2 -o package.pt2";

/// The packages without probes that the process has loaded.
class Packages {
 public:
  /// Cheap unless a library was loaded or unloaded since the last time. Then it waits for the
  /// constructors of any library that is being loaded, which may run ops, so hold no lock. It also
  /// connects the probes of the other packages, which may have been loaded before this library.
  static void search();
  /// Takes the result of the latest search, as a watch starts and later.
  void begin();
  void refresh();
  [[nodiscard]] bool any() const { return code_ && !code_->without_probes.empty(); }
  /// A package that a search has found tells the thread's watches when it runs. This is true if one
  /// could not, or not yet.
  [[nodiscard]] bool may_have_run_unseen() const { return unseen_; }
  /// Whether a package is among the callers of the current op. Walks the stack.
  [[nodiscard]] bool calling() const;
  /// The same for any package, with probes or not. It searches first.
  static bool any_calling();

  using Ranges = std::vector<std::pair<uintptr_t, uintptr_t>>;
  struct Found {
    Ranges without_probes;
    Ranges all;
    uint64_t newest = 0;  // the loader's generation when the last of them was first found
    bool mute = false;    // one of them cannot tell when it runs
  };

 private:
  uint64_t generation_ = 0;
  bool unseen_ = false;
  std::shared_ptr<const Found> code_;
};

}  // namespace halfwatch::detail
