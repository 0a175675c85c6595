#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>

namespace halfwatch::detail {

/// Calls `fn` with a Python dispatch mode under the thread's own, so that those see what they
/// always see. Returns false, and does not call it, while torch traces with a mode of its own.
/// `mode` must never die.
inline bool with_lowest_dispatch_mode(PyObject* mode, c10::impl::PyInterpreter* interpreter,
                                      c10::function_ref<void()> fn) {
  using Modes = c10::impl::TorchDispatchModeTLS;
  using Key = c10::impl::TorchDispatchModeKey;
  for (const Key key : {Key::FAKE, Key::PROXY, Key::FUNCTIONAL}) {
    if (Modes::get_mode(key)) return false;
  }
  static const auto* const lowest = new std::shared_ptr(
      std::make_shared<c10::impl::PyObject_TorchDispatchMode>(mode, interpreter));
  const Modes before = Modes::get_state();  // NOLINT(*-copy-initialization): it changes
  const auto restore = c10::make_scope_exit([&] { Modes::set_state(before); });
  std::vector<std::shared_ptr<c10::impl::PyObject_TorchDispatchMode>> others;
  while (Modes::stack_len() > 0) others.push_back(Modes::pop_stack());
  others.push_back(*lowest);
  for (; !others.empty(); others.pop_back()) Modes::push_non_infra_mode_onto_stack(others.back());
  fn();
  return true;
}

}  // namespace halfwatch::detail
