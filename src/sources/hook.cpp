#include "sources/hook.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/error.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#include <torch/library.h>

#include <algorithm>
#include <exception>

#include "naming/host.h"
#include "scan/backend.h"
#include "scan/parallel.h"
#include "scan/tensor.h"
#include "sources/common_ops.h"
#include "sources/forks.h"
#include "sources/frames.h"
#include "sources/views.h"
#include "torch_private/no_hook.h"
#include "torch_private/version.h"
#include "trace/step.h"
#include "watch/packages.h"

namespace halfwatch::detail {
namespace {

thread_local bool inside_custom_op = false;

/// Lets the hook see the ops that one op calls.
class LookInside {
 public:
  explicit LookInside(bool custom)
      : outer_(std::exchange(inside_custom_op, inside_custom_op || custom)) {
    set_hook_hidden(false);
  }
  LookInside(const LookInside&) = delete;
  LookInside& operator=(const LookInside&) = delete;
  ~LookInside() {
    set_hook_hidden(true);
    inside_custom_op = outer_;
  }

 private:
  bool outer_;
};

void pass_through(const Listeners& listeners, size_t next, Call& call, Listener::Proceed run_op) {
  while (next < listeners.size() && listeners[next]->closed.load(std::memory_order_relaxed)) ++next;
  if (next == listeners.size()) return run_op();
  listeners[next]->handle(call, [&] { pass_through(listeners, next + 1, call, run_op); });
}

bool has_wrapper(Arguments args) {
  bool found = false;
  for (const c10::IValue& arg : args)
    for_each_tensor(arg, [&](const at::Tensor& tensor) { found = found || is_wrapper(tensor); });
  return found;
}

bool has_news(const Listeners& listeners) {
  bool any = false;
  for (const auto& listener : listeners) any |= listener->has_news.load();
  return any;
}

/// Returns the first exception that a listener's reaction threw.
std::exception_ptr deliver(const Listeners& listeners) {
  std::exception_ptr first;
  for (const auto& listener : Listeners(listeners)) {  // a callback may end the watch
    try {
      listener->deliver();
    } catch (...) {
      if (!first) first = std::current_exception();
    }
  }
  return first;
}

void react(const Listeners& listeners) {
  if (!has_news(listeners)) return;
  if (const std::exception_ptr reaction = deliver(listeners)) std::rethrow_exception(reaction);
}

[[gnu::noinline]] void react_after_op(const Frame& frame) {
  if (frame.compiled || Packages::any_calling()) return react_in_kernel(*frame.listeners);
  react(*frame.listeners);
}

/// `run` calls the op's kernel with these dispatch keys and returns the results, which a non-empty
/// `replacement` then overrides.
void intercept(const Op& op, Arguments args, c10::DispatchKeySet keys,
               std::vector<c10::IValue>& replacement,
               c10::function_ref<Arguments(c10::DispatchKeySet)> run) {
  const std::shared_ptr<const Frame> frame = hold_current_frame();
  if (frame == nullptr || !frame->listening()) {  // it ended on another thread
    drop_ended_frames();
    run(keys & kBelow);
    return;
  }
  const Listeners& listeners = *frame->listeners;
  const HideHook hidden;
  if (keys.has(c10::DispatchKey::Python) && host() != nullptr && has_wrapper(args) &&
      host()->show_plain_ops([&] { run(keys & kBelow); }))
    return;
  Call call{op, *frame, args, inside_custom_op, {}, &replacement};
  const auto run_op = [&] { call.results = run(keys & kBelow); };
  const auto look_inside = [&] {
    const LookInside look(op.is(kCustom));
    run_op();
  };
  if (op.is(kTransparent)) return look_inside();
  const bool nested = op.is(kCustom) && std::ranges::any_of(listeners, &Listener::nested);
  try {
    pass_through(listeners, 0, call, nested ? Listener::Proceed(look_inside) : run_op);
  } catch (...) {
    deliver(listeners);  // the op's own exception goes before any reaction's
    throw;
  }
  if (has_news(listeners)) react_after_op(*frame);
}

}  // namespace

PassiveObserver::PassiveObserver(const Op& op, c10::DispatchKeySet keys)
    : op_(op), frame_(hold_current_frame()) {
  const Listeners* const all = frame_ != nullptr ? frame_->listeners.get() : nullptr;
  if (all == nullptr || all->size() != 1 || !all->front()->passive ||
      all->front()->closed.load(std::memory_order_relaxed) || op.is(kAnnounced) ||
      keys.has(c10::DispatchKey::Python)) {
    frame_ = nullptr;
  }
}

void PassiveObserver::returned(Arguments args, Arguments results) const {
  Listener& listener = *frame_->listeners->front();
  listener.returned({op_, *frame_, args, /*inside_custom_op=*/false, results});
  if (listener.has_news) react_after_op(*frame_);
}

void PassiveObserver::threw(Arguments args, const std::exception& error) const {
  frame_->listeners->front()->threw({op_, *frame_, args, /*inside_custom_op=*/false}, error);
  deliver(*frame_->listeners);  // the op's own exception goes before any reaction's
}

void fallback(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
              torch::jit::Stack* stack) {
  const Op& op = classify(handle);
  const Arguments on_stack = torch::jit::last(*stack, op.parameters.size());
  const c10::SmallVector<c10::IValue, 8> args(on_stack.begin(), on_stack.end());
  const size_t below = stack->size() - args.size();
  const auto run = [&](c10::DispatchKeySet next) {
    handle.redispatchBoxed(next, stack);
    return Arguments(*stack).slice(below);
  };
  std::vector<c10::IValue> replacement;
  intercept(op.as_called(args), args, keys, replacement, run);
  if (replacement.empty()) return;
  stack->resize(below);
  stack->insert(stack->end(), replacement.begin(), replacement.end());
}

void react_in_kernel(const Listeners& listeners) {
  if (!has_news(listeners)) return;
  for (const auto& listener : Listeners(listeners)) {
    try {
      listener->deliver();
    } catch (...) {
      listener->defer(std::current_exception());
    }
  }
}

void deliver_findings() {
  if (hook_active()) react(*current_frame()->listeners);
}

void taken_out(const at::Tensor& tensor) {
  if (!hook_active()) return;
  const std::shared_ptr<const Frame> frame = hold_current_frame();
  if (frame->compiled) return;  // a kernel's launcher asks for the address
  const HideHook hidden;
  for (const auto& listener : *frame->listeners) {
    if (listener->follows_tensors.load(std::memory_order_relaxed)) listener->taken_out(tensor);
  }
  react(*frame->listeners);
}

void before_resize(const c10::Storage& memory) {
  static const auto* const op = new Op{.name = "resize_", .facts = kMetadata};
  if (!hook_active() ||
      (memory.device_type() != at::kCPU && memory.device_type() != backend::kType))
    return;
  const Frame& frame = *current_frame();
  const c10::IValue tensor = over(memory, at::kByte, {0}, {1}, 0);
  Call call{*op, frame, tensor, inside_custom_op};
  for (const auto& listener : *frame.listeners) listener->begin(call);
}

bool in_custom_op() { return inside_custom_op; }

void install_hook() {
  static const bool installed = [] {
    if (const auto wrong = wrong_torch_version(aoti_torch_abi_version()); wrong[0] != 0)
      throw Error(wrong.data());
    auto& dispatcher = c10::Dispatcher::singleton();
    if (dispatcher.hasBackendFallbackForDispatchKey(kHookKey)) {
      throw Error("another library, or a second copy of halfwatch, has claimed the dispatch key " +
                  std::string(hook_key()) + ", which halfwatch needs");
    }
    // Never unregistered: other threads may be inside the hook while the process exits.
    static auto* const any =
        new torch::Library(torch::Library::IMPL, "_", kHookKey, __FILE__, __LINE__);
    static auto* const aten =
        new torch::Library(torch::Library::IMPL, "aten", kHookKey, __FILE__, __LINE__);
    any->fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
    register_views(*aten);
    register_common_ops(*aten);
    prepare_for_forks();
    end_pool_at_forks();
    return true;
  }();
  static_cast<void>(installed);
}

const char* hook_key() { return c10::toString(kHookKey); }

bool hook_active() {
  if (!hook_enabled()) return false;
  const Frame* frame = current_frame();
  return frame != nullptr && frame->listening() && !hook_hidden();
}

}  // namespace halfwatch::detail
