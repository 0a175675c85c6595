#include "watch/session.h"

#include <fmt/format.h>
#include <halfwatch/detail/host.h>

#include <charconv>

#include "core/no_hook.h"
#include "core/recycle.h"
#include "naming/host.h"
#include "scan/backend.h"
#include "scan/tensor.h"
#include "watch/fast_path.h"
#include "watch/writes.h"

namespace halfwatch::detail {
namespace {

std::atomic<int> scan_delay{0};
std::atomic<bool> take_shortcuts{true};
std::atomic<int64_t> least_dense{kDenseFrom};

Options validated(Options options) {
  validate(options);
  return options;
}

std::optional<int> rank_from_environment() {
  const char* variable = std::getenv("RANK");  // NOLINT(concurrency-mt-unsafe)
  const std::string_view text = variable != nullptr ? variable : "";
  int rank = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), rank);
  return error == std::errc() && end == text.end() ? std::optional(rank) : std::nullopt;
}

}  // namespace

void delay_scans(int batch) { scan_delay = batch; }

void use_shortcuts(bool enabled) { take_shortcuts = enabled; }

void always_dense(bool enabled) { least_dense = enabled ? 0 : kDenseFrom; }

void validate(const Options& options) {
  const auto at_least = [](const char* name, auto value, int least) {
    if (!(value >= least))
      throw Error(fmt::format("option {} must be at least {}, not {}", name, least, value));
  };
  at_least("near_miss_bits", options.near_miss_bits, 0);
  at_least("min_headroom_bits", options.min_headroom_bits, 0);
  at_least("replay_bytes", options.replay_bytes, 0);
  at_least("max_ops", options.max_ops, 1);
  at_least("max_findings", options.max_findings, 1);
  at_least("max_sites", options.max_sites, 1);
  at_least("capture_bytes", options.capture_bytes, 1);
  at_least("rank", options.rank.value_or(0), 0);
  if (options.require_dtype &&
      (!c10::isFloatingType(*options.require_dtype) || !format_of(*options.require_dtype))) {
    throw Error(fmt::format("option require_dtype must be a floating-point dtype, not {}",
                            c10::toString(*options.require_dtype)));
  }
  if (options.on_finding != OnFinding::record && options.on_finding != OnFinding::raise) {
    throw Error("option on_finding must be record or raise");
  }
}

Session::Session(Options chosen)
    : Pipeline(validated(std::move(chosen)), take_shortcuts, least_dense, scan_delay) {
  nested = options.nested;
  passive = true;
  namer.set_model(options.model);
  builder.data.rank = options.rank ? options.rank : rank_from_environment();
  Packages::search();
  packages.refresh();
}

template <class Fn>
bool Session::guarded(std::string_view op, const Fn& fn) {
  const auto lock = lock_politely(mutex_);
  if (closed.load(std::memory_order_relaxed)) return false;
  bool done = false;
  try {
    fn();
    builder.catch_up();
    done = true;
  } catch (const std::exception& error) {
    builder.unobserved(op, first_line(error.what()));
  }
  if (builder.has_news()) has_news = true;
  return done;
}

void Session::handle(Call& call, Proceed proceed) {
  const Op& op = call.op;
  if (call.inside_custom_op && !nested) return proceed();
  if (op.changes_first_argument()) {
    guarded(op.name, [&] {
      for (const c10::IValue& arg : call.args.slice(0, call.args.empty() ? 0 : 1))
        for_each_tensor(arg, [&](const at::Tensor& tensor) { before_change(*this, tensor); });
    });
    if (op.is(kMetadata)) return proceed();
  }
  if (op.is(kAdopts)) {
    guarded(op.name, [&] { intake_.adopt(call.args[0]); });
    return proceed();
  }
  if (op.is(kMutates | kAllocates)) Packages::search();
  // Most ops leave their operands as they were, and take the lock only once, after they have run.
  if (op.is(kMutates | kAsserts) || analysis != nullptr || (nested && op.is(kCustom)))
    return surround(call, proceed);
  try {
    proceed();
  } catch (const std::exception& error) {
    threw(call, error);
    throw;
  }
  returned(call);
}

void Session::threw(const Call& call, const std::exception& error) {
  guarded(call.op.name, [&] {
    Step step(call);
    intake_.read_inputs(step);
    failed(step, call, error);
  });
}

void Session::returned(const Call& call) {
  const Op& op = call.op;
  // reshape, contiguous, to and dropout mostly return their operand's memory.
  if (!op.is(kCustom | kCollective) && call.results.size() == 1 && call.results[0].isTensor()) {
    const at::Tensor& output = call.results[0].toTensor();
    const bool shared =
        output.use_count() > 1 || output.unsafeGetTensorImpl()->unsafe_storage().use_count() > 1;
    if (shared && is_view(op, call.args, output)) return;
  }
  guarded(op.name, [&] {
    std::optional<Stats> scanned;
    if (!take_fast_path(*this, call, scanned) && !push_sketch(*this, call))
      make_step(call, scanned);
  });
}

/// For an op that has run, and has left its operands as they were.
[[gnu::noinline]] void Session::make_step(const Call& call, const std::optional<Stats>& scanned) {
  StepPtr step = make_recycled<Step>(call);
  intake_.read_inputs(*step);
  complete(std::move(step), call, scanned);
}

/// For an op whose operands must be looked at before it runs.
void Session::surround(Call& call, Proceed proceed) {
  StepPtr step = make_recycled<Step>(call);
  const bool begun = guarded(call.op.name, [&] {
    intake_.read_inputs(*step);
    if (!call.op.is(kAsserts) || std::ranges::none_of(step->inputs, on_gpu)) return;
    // After a device-side assert, no statistics arrive and no operand can be read.
    analyze_all();
    Backlog::redeem(*step);
  });
  if (!begun) return proceed();
  try {
    proceed();
  } catch (const std::exception& error) {
    guarded(call.op.name, [&] { failed(*step, call, error); });
    throw;
  }
  guarded(call.op.name, [&] { complete(std::move(step), call); });
}

class Session::KernelStep final : public Underway {
 public:
  KernelStep(Session& session, const Call& call)
      : step(make_recycled<Step>(call)), session_(session) {}

  void end(const Call& call) override {
    session_.guarded(call.op.name, [&] { session_.complete(std::move(step), call); });
  }

  StepPtr step;

 private:
  Session& session_;
};

std::unique_ptr<Listener::Underway> Session::begin(Call& call) {
  if (call.inside_custom_op && !nested) return nullptr;
  if (analysis != nullptr && call.frame.compiled) {
    unobserved(kPackage,
               "only a watch sees its kernels; give this the model before it is compiled");
    return nullptr;
  }
  if (call.op.is(kMetadata)) {
    const auto stream = call.frame.compiled ? call.frame.compiled->stream : std::nullopt;
    guarded(call.op.name, [&] {
      for (const c10::IValue& arg : call.args)
        for_each_tensor(arg,
                        [&](const at::Tensor& tensor) { before_change(*this, tensor, stream); });
    });
    return nullptr;
  }
  auto kernel = std::make_unique<KernelStep>(*this, call);
  Step& step = *kernel->step;
  const bool begun = guarded(call.op.name, [&] {
    intake_.read_inputs(step);
    // The kernel's other outputs may be made from this one, which must not be scanned before then.
    for_each_mutated(call.op, call.args, [&](const at::Tensor& tensor) {
      const bool read = std::ranges::any_of(
          step.inputs, [&](const Value& input) { return input.tensor.is_same(tensor); });
      if (!read && is_plain(tensor)) storages[tensor]->begin_write(step.serial, true);
    });
  });
  return begun ? std::move(kernel) : nullptr;
}

void Session::ran(Call& call, Proceed make_views) {
  if ((call.inside_custom_op && !nested) || analysis != nullptr) return;
  guarded(call.op.name, [&] {
    std::optional<Stats> scanned;
    if (take_fast_path(*this, call, scanned)) return;
    make_views();
    make_step(call, scanned);
  });
}

void Session::released(const at::Tensor& buffer) {
  static const auto* const op = new Op{.name = "release"};
  guarded(op->name, [&] {
    const Storage* storage = storages.find(buffer);
    if (storage == nullptr || (backlog.empty() && !storage->tainted() && !storage->lineage.mask))
      return;
    const auto step = make_recycled<Step>(*op);
    step->serial = ++serial;
    step->released = true;
    step->inputs.emplace_back(buffer, storages[buffer], 0).tensor.reset();
    submit(step);
  });
}

void Session::complete(StepPtr ended, const Call& call, const std::optional<Stats>& scanned) {
  Step& step = *ended;
  const Op& op = *step.op;
  if (op.is(kMutates | kAllocates)) packages.refresh();
  if (!package_seen_ && !step.compiled && packages.calling()) package_ran();
  step.seen_inside = nested && serial > step.serial && op.is(kCustom);
  step.results = call.results;
  intake_.read_outputs(step, call);
  if (step.index != 0) {
    step.scope = namer.name(call, call.results);
    if (scanned) {
      step.outputs[0].ticket.stats = scanned;
    } else {
      intake_.scan_outputs(step);
    }
  } else if (options.poison_empty && step.allocates && !op.parameters[0].written) {
    const NoHookGuard no_hook;
    for (const Value& output : step.float_outputs()) {
      throw_if_capturing(output.tensor);
      output.tensor.fill_(std::numeric_limits<double>::quiet_NaN());
    }
  }
  const auto says_something = [&](const c10::IValue& result) {
    return result.isScalar() || (result.isTensor() && op.is(kPicks) &&
                                 result.toTensor().defined() && result.toTensor().numel() == 0);
  };
  step.reads_out = call.results.size() == 1 && says_something(call.results[0]);
  if (step.outputs.empty() && !step.reads_out && Backlog::ready(step) && analysis == nullptr)
    return;
  intake_.mark_done(step);
  submit(std::move(ended));
}

void Session::failed(Step& step, const Call& call, const std::exception& error) {
  if (dynamic_cast<const FindingError*>(&error) != nullptr)
    return;  // ours, from inside a custom op
  for (const Value& input : step.inputs) throw_if_capturing(input.tensor);
  analyze_all();
  Backlog::redeem(step);
  step.index = ++builder.data.counts.ops;
  step.scope = namer.name(call, {});
  step.autocast = autocast_dtype();
  if (analyzer.thrown(step, error.what())) return;
  if (analysis != nullptr) analysis->thrown(step, first_line(error.what()));
  std::string warning = fmt::format("{} threw: {}", step.op->name, first_line(error.what()));
  if (dynamic_cast<const c10::Error*>(&error) != nullptr) return builder.warn(std::move(warning));
  passed_through_ = {step.index, std::move(warning)};
}

/// Scans a tensor as it is now, and holds any fault in it against the run.
void Session::check(const Op& op, const at::Tensor& tensor, std::optional<void*> stream,
                    bool counted) {
  const NoHookGuard no_hook;
  auto [values, why_not] = is_exact(tensor) ? Readable{tensor} : readable(tensor);
  if (why_not != nullptr) throw Error(why_not);
  if (values.numel() == 0) return;
  throw_if_capturing(values, stream);
  if (!values.is_cpu()) gpu = values.device();
  // A copy to the host may still be on its way.
  if (const Storage* known = storages.find(values)) analyze_keepers(*this, *known, {});
  const auto checked = make_recycled<Step>(op);
  Step& step = *checked;
  step.serial = ++serial;
  step.index = counted ? ++builder.data.counts.ops : 0;
  step.recorded = true;
  step.frame = current_frame();
  if (step.frame != nullptr) step.scope = step.frame->scope;
  const std::shared_ptr<Storage>& storage = storages[values];
  storage->last_use = step.serial;
  Value& value = step.outputs.emplace_back(std::move(values), storage, 0);
  step.opaque = !value.tensor.is_same(tensor) || tensor.is_complex();
  if (value.floating()) scanner.submit(value.tensor, value.ticket, stream);
  if (stream) value.tensor = at::Tensor();
  intake_.mark_done(step);
  submit(checked);
}

void Session::package_ran() {
  if (!std::exchange(package_seen_, true)) builder.unobserved(kPackage, kInsidePackage);
}

void Session::require_open(const char* function) const {
  if (closed) throw Error(fmt::format("{}() was called on a watch that has finished", function));
}

void Session::set_analysis(std::shared_ptr<Analysis> chosen) {
  analysis = std::move(chosen);
  passive = false;
}

void Session::name_modules(const Modules& model) {
  require_open("name_modules");
  guarded("name_modules", [&] { namer.set_model(model); });
}

void Session::record(std::string_view name, const at::Tensor& tensor, std::optional<void*> stream) {
  require_open("record");
  if (!tensor.defined()) throw Error(fmt::format("record('{}'): the tensor is undefined", name));
  if (is_exact(tensor)) return;
  guarded(name, [&] { check(recorded_op(name), local_part(tensor), stream, /*counted=*/true); });
}

void Session::unobserved(std::string_view name, std::string_view reason) {
  guarded(name, [&] { builder.unobserved(name, reason); });
}

void Session::warn(const std::string& warning) {
  guarded("warning", [&] { builder.warn(warning); });
}

void Session::mark_results(const Tensors& results) {
  static const Op& op = recorded_op("result");
  bool any_ours = false;
  bool any_strange = false;
  for (const at::Tensor& result : results) {
    guarded(op.name, [&] {
      const at::Tensor tensor = local_part(result);
      const Storage* storage = storages.find(tensor);
      if (storage != nullptr && intake_.collectives.in_flight(*storage)) {
        any_ours = true;  // finish() reads it, if it can
        return;
      }
      if (is_exact(tensor)) {
        if (storage != nullptr && is_plain(tensor)) check(op, tensor, {}, /*counted=*/false);
        return;
      }
      const bool strange =
          is_plain(tensor) && tensor.numel() > 0 && (storage == nullptr || storage->last_write < 0);
      (strange ? any_strange : any_ours) = true;
      check(op, tensor, {}, /*counted=*/false);
      if (analysis != nullptr) analysis->result(tensor);
    });
  }
  if (!any_strange) return;
  Packages::search();
  guarded(op.name, [&] {
    packages.refresh();
    if (packages.any()) {
      package_ran();
    } else if (!any_ours && builder.data.counts.ops > 0) {
      builder.warn(
          "no watched op wrote the result; if another thread computed it, attach that thread");
    }
  });
}

Report Session::finish(bool cut_short) {
  guarded("collective", [&] {
    if (!intake_.collectives.any()) return;
    analyze_all();  // which waits for those that run on the program's own streams
    for (const auto& [op, tensor, complete] : intake_.collectives.unread()) {
      if (complete) {
        check(*op, tensor, {}, /*counted=*/true);
      } else {
        builder.warn(fmt::format(
            "{} had not finished when the watch ended, so its buffer was not read", op->name));
      }
    }
  });
  guarded("late scans", [&] { analyze_all(); });
  guarded("verdict", [&] {
    namer.settle();
    scanner.reading([&] { analyzer.finish(cut_short || scans_lost); });
  });
  guarded("analysis", [&] {
    if (analysis != nullptr) analysis->finish();
    analyzer.origins.sweep(/*all=*/true);
  });
  const auto lock = lock_politely(mutex_);
  if (!closed.exchange(true)) {
    namer.settle();
    // A tensor that no op wrote, and that has not outlived the watch, was most likely made in it.
    if (std::ranges::any_of(std::exchange(intake_.untracked_inputs, {}), &WeakStorage::expired))
      package_ran();
    if (packages.any() && !package_seen_) {
      builder.warn(
          "an AOTInductor package without probes is loaded; if it ran, its kernels were not seen");
    }
    if (passed_through_ && passed_through_->first == builder.data.counts.ops)
      builder.warn(passed_through_->second);
    backlog.clear();
    storages.clear();
    report_ = builder.close();
    namer.set_model({});
  }
  return report_.value();
}

void Session::forked() {
  std::construct_at(&mutex_);
  has_news = false;
  closed = true;
  ReportData data;
  add_unobserved(data,
                 {"fork", "a watch does not go on in a forked child; start a new one there", 1});
  std::construct_at(&report_, seal(std::move(data)));
}

void Session::deliver() {
  if (!has_news.exchange(false)) return;
  std::vector<Finding> news;
  std::exception_ptr deferred;
  {
    const auto lock = lock_politely(mutex_);
    news = builder.take_news();
    deferred = std::exchange(deferred_, nullptr);
  }
  std::ranges::stable_sort(news, {}, [](const Finding& one) { return place_in_run(one.index); });
  try {
    for (const Finding& finding : news) {
      if (options.callback) unwatched([&] { options.callback(finding); });
    }
  } catch (...) {
    if (!deferred) throw;
  }
  // A second exception, from an op in a destructor, would end the process.
  if (std::uncaught_exceptions() > 0) return;
  if (deferred) std::rethrow_exception(deferred);
  if (!news.empty() && options.on_finding == OnFinding::raise) throw FindingError(news.front());
}

void Session::defer(const std::exception_ptr& reaction) {
  const auto lock = lock_politely(mutex_);
  deferred_ = reaction;
  has_news = true;
}

}  // namespace halfwatch::detail
