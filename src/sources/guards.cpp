#include <fmt/format.h>
#include <halfwatch/aoti.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/watch.h>

#include "scan/tensor.h"
#include "sources/analyse.h"
#include "sources/frames.h"
#include "torch_private/no_hook.h"

namespace halfwatch {
namespace {

Report& interrupted_report() {
  thread_local Report report;
  return report;
}

}  // namespace

Report last_report() { return interrupted_report(); }

Watch::Watch(Options options, std::source_location where)  // NOLINT(*-value-param): public
    : session_(std::make_shared<detail::Session>(options)),
      frame_(detail::enter_listener(session_, where)) {}

Watch::~Watch() {
  try {
    finish();
  } catch (...) {  // NOLINT(bugprone-empty-catch): a reaction to a finding has nowhere to go
  }
}

void Watch::name_modules(const Modules& model) { session_->name_modules(model); }

void Watch::record(std::string_view name, const at::Tensor& tensor) {
  session_->record(name, tensor, std::nullopt);
  session_->deliver();
}

void Watch::record(std::string_view name, const Buffer& buffer) {
  session_->record(name, detail::wrap(buffer), buffer.stream);
  session_->deliver();
}

void Watch::unobserved(std::string_view name, std::string_view reason) {
  if (session_->closed) throw Error("unobserved() was called on a watch that has finished");
  session_->unobserved(name, reason);
}

void Watch::step() { session_->set_step(std::nullopt); }

Report Watch::finish() {
  detail::check_hook();
  Report report = session_->finish();
  detail::leave(frame_);
  session_->deliver();
  return report;
}

Scope::Scope(std::string_view name, std::source_location where)
    : frame_(detail::enter_scope(name, where)) {}

Scope::~Scope() { detail::leave(frame_); }

Attach::Attach(const Watch& watch) {
  const auto& session = detail::Access::session(watch);
  if (session->closed) throw Error("cannot attach to a watch that has finished");
  frame_ = detail::enter_listener(session);
}

Attach::~Attach() { detail::leave(frame_); }

namespace detail {

void finish_interrupted(Watch& watch) noexcept {
  try {
    watch.finish();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the program's own exception goes first
  }
  set_last_report(watch.finish());
}

void set_last_report(Report report) { interrupted_report() = std::move(report); }

bool hears_this_thread(const Watch& watch) {
  const std::shared_ptr<Listener> session = Access::session(watch);
  return hook_active() && std::ranges::count(*current_frame()->listeners, session) > 0;
}

bool has_written(Watch& watch, const at::Tensor& tensor) {
  return Access::session(watch)->has_written(tensor);
}

void forget(Watch& watch, const at::Tensor& tensor) { Access::session(watch)->forget(tensor); }

void cut_short(Watch& watch) { Access::session(watch)->stopped = true; }

void set_step(Watch& watch, int64_t step) { Access::session(watch)->set_step(step); }

void begin_update(Watch& watch, const std::string& optimizer, double epsilon,
                  const Tensors& weights) {
  Access::session(watch)->begin_update({optimizer, epsilon}, weights);
}

void end_update(Watch& watch, bool skipped) {
  Access::session(watch)->end_update(skipped);
  Access::session(watch)->deliver();
}

void mark_results(Watch& watch, const Result& result) {
  Access::session(watch)->mark_results(result.tensors, non_finite(result.numbers) > 0);
}

void gather_ivalue(const c10::IValue& value, Tensors& found) {
  if (value.isGenericDict()) {
    for (const auto& item : value.toGenericDict()) gather_ivalue(item.value(), found);
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) gather_ivalue(item, found);
  } else if (value.isTuple()) {
    for (const c10::IValue& item : value.toTupleRef().elements()) gather_ivalue(item, found);
  } else if (value.isTensor()) {
    gather(value.toTensor(), found);
  }
}

Watched<Tensors> analyse(const Computation& fn, Options options,
                         const std::function<std::shared_ptr<Analysis>(Session&)>& make) {
  options.synchronous = true;
  Watch watch(std::move(options), std::source_location());
  Session& session = *Access::session(watch);
  session.set_analysis(make(session));
  return run_under(watch, fn);
}

Watched<Tensors> run_package(const Computation& fn, const Tensors& inputs, Options options,
                             bool probed) {
  Watch watch(std::move(options));
  if (probed) return run_under(watch, fn);
  declare_unobserved(kPackage, kInsidePackage);
  for (size_t i = 0; i < inputs.size(); ++i) watch.record(fmt::format("input {}", i), inputs[i]);
  Tensors outputs;
  unwatched([&] { outputs = fn(); });
  for (size_t i = 0; i < outputs.size(); ++i) watch.record(fmt::format("output {}", i), outputs[i]);
  return {std::move(outputs), watch.finish()};
}

}  // namespace detail
}  // namespace halfwatch
