#pragma once

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/Exception.h>

namespace halfwatch::detail {

// LibTorch has no key meant for this. No release registers anything on this one, and it lies above
// autocast and autograd, so ops arrive as the user called them.
inline constexpr c10::DispatchKey kHookKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// Calls `fn` with the hook off, and nothing else changed.
template <class Fn>
void unwatched(const Fn& fn) {
  const c10::impl::ExcludeDispatchKeyGuard hidden(kHookKey);
  fn();
}

/// Hides halfwatch's own tensor ops from the hook, autograd, autocast, tracers, dispatch modes,
/// the profiler and the warning handler.
class NoHookGuard {
 public:
  NoHookGuard() {
    if (at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION)) profiler_.emplace();
  }

 private:
  struct Silence final : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  };

  c10::impl::ForceDispatchKeyGuard keys_{
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
  c10::AutoGradMode grad_{false};
  // Switching it takes long, so that is done only if something listens to ops.
  std::optional<at::DisableRecordFunctionGuard> profiler_;
  Silence silence_;
  c10::WarningUtils::WarningHandlerGuard warnings_{&silence_};
};

}  // namespace halfwatch::detail
