#pragma once

#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/Exception.h>

namespace halfwatch::detail {

// LibTorch has no key meant for this. No release registers anything on this one, and it lies above
// autocast and autograd, so ops arrive as the user called them. It is reserved for tests, so the
// first watch checks that nothing else has claimed it.
inline constexpr c10::DispatchKey kHookKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// Whether the hook is switched on for this thread.
inline bool hook_enabled() { return c10::impl::tls_is_dispatch_key_included(kHookKey); }
inline void set_hook_enabled(bool on) { c10::impl::tls_set_dispatch_key_included(kHookKey, on); }

/// Whether ops pass it by all the same, as those inside a kernel do.
inline bool hook_hidden() { return c10::impl::tls_is_dispatch_key_excluded(kHookKey); }
inline void set_hook_hidden(bool on) { c10::impl::tls_set_dispatch_key_excluded(kHookKey, on); }

/// Hides the hook, and changes nothing else.
class HideHook {
  c10::impl::ExcludeDispatchKeyGuard hidden_{kHookKey};
};

template <class Fn>
void unwatched(const Fn& fn) {
  const HideHook hidden;
  fn();
}

/// Switches autocast off for all devices.
class NoAutocast {
  c10::impl::ExcludeDispatchKeyGuard hidden_{c10::autocast_dispatch_keyset};
};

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
