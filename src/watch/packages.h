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
  /// Takes the result of the latest search.
  void refresh();
  [[nodiscard]] bool any() const { return code_ && !code_->without_probes.empty(); }
  /// Whether a package is among the callers of the current op. Walks the stack.
  [[nodiscard]] bool calling() const;
  /// The same for any package, with probes or not. It searches first.
  static bool any_calling();

  using Ranges = std::vector<std::pair<uintptr_t, uintptr_t>>;
  struct Found {
    Ranges without_probes;
    Ranges all;
  };

 private:
  uint64_t generation_ = 0;
  std::shared_ptr<const Found> code_;
};

}  // namespace halfwatch::detail
