#include "watch/session.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <halfwatch/detail/host.h>
#include <sys/mman.h>

#include "core/launch.h"
#include "core/recycle.h"
#include "naming/host.h"
#include "scan/backend.h"
#include "scan/tensor.h"
#include "torch_private/no_hook.h"
#include "watch/fast_path.h"
#include "watch/holders.h"
#include "watch/writes.h"

namespace halfwatch::detail {
namespace {

std::atomic<int> open_sessions{0};
std::atomic<int> scan_delay{0};
std::atomic<bool> take_shortcuts{true};
std::atomic<int64_t> least_dense{kDenseFrom};

/// A pool's threads may hold a session long after its end, and must not keep the model alive.
Options without_model(Options options) {
  validate(options);
  options.model = {};
  return options;
}

Report only_unobserved(const char* name, const char* reason) {
  ReportData data;
  add_unobserved(data, {name, reason, 1});
  return seal(std::move(data));
}

/// A lone -Inf may be a mask's, which only the tensor around it can tell.
bool is_bad_number(const c10::IValue& value, bool may_be_mask) {
  return value.isDouble() && !std::isfinite(value.toDouble()) &&
         !(may_be_mask && value.toDouble() < 0);
}

}  // namespace

const Op& result_op() {
  static const Op& op = recorded_op("result");
  return op;
}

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

Session::Session(const Options& chosen)
    : Pipeline(without_model(chosen), take_shortcuts, least_dense, scan_delay) {
  nested = options.nested;
  passive = true;
  namer.set_model(chosen.model);
  builder.data.rank = options.rank;
  if (const auto launched = options.rank ? std::nullopt : launch())
    builder.data.rank = launched->rank;
  Packages::search();
  packages.begin();
  ++open_sessions;
}

Session::~Session() {
  if (!closed) --open_sessions;
  if (std::atomic<bool>* flag = child_ran_) munmap(flag, sizeof *flag);
}

template <class Fn>
bool Session::guarded(std::string_view op, const Fn& fn) {
  const std::thread::id thread = std::this_thread::get_id();
  if (owner_.load(std::memory_order_relaxed) == thread) return false;
  const auto lock = lock_politely(mutex_);
  if (closed.load(std::memory_order_relaxed)) return false;
  owner_.store(thread, std::memory_order_relaxed);
  const auto disown = c10::make_scope_exit([&] { owner_.store({}, std::memory_order_relaxed); });
  bool done = false;
  try {
    fn();
    builder.catch_up();
    done = true;
  } catch (const std::exception& error) {
    builder.unobserved(op, first_line(error.what()));
  }
  if (builder.has_news()) has_news = true;
  follows_tensors.store(!analyzer.taints().empty() || !backlog.empty(), std::memory_order_relaxed);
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
    if (op.is(kMetadata)) {
      proceed();
      if (op.name == "aten::set_")
        guarded(op.name, [&] { intake_.loaded(call.args[0].toTensor()); });
      return;
    }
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
    if (shared && is_view(op, call.args, output)) {
      if (follows_tensors.load(std::memory_order_relaxed)) viewed(output, output);
      return;
    }
  }
  guarded(op.name, [&] {
    std::optional<Stats> scanned;
    if (take_fast_path(*this, call, scanned)) return;
    if (push_sketch(*this, call)) return note(call);
    make_step(call, scanned);
  });
}

void Session::note(const Call& call) {
  if (!analyzer.taints().empty() || !backlog.empty()) note_tensors(*this, call);
}

void Session::viewed(const at::Tensor& operand, const at::Tensor& view) {
  guarded("view", [&] { note_view(*this, operand, view); });
}

void Session::taken_out(const at::Tensor& tensor) {
  guarded(result_op().name, [&] { check_if_suspect(tensor); });
}

bool Session::has_written(const at::Tensor& tensor) {
  bool written = false;
  guarded("view", [&] {
    const Storage* storage = storages.find(tensor);
    written = storage != nullptr && storage->last_write >= 0;
  });
  return written;
}

void Session::forget(const at::Tensor& tensor) {
  guarded("view", [&] { forget_tensor(*this, tensor); });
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
  const bool bad_number = step.reads_out && step.inputs.size() == 1 &&
                          is_bad_number(call.results[0], step.inputs[0].storage->lineage.mask);
  if (!step.outputs.empty() || step.reads_out || !Backlog::ready(step) || analysis != nullptr) {
    intake_.mark_done(step);
    submit(std::move(ended));
  }
  note(call);
  if (bad_number) check_if_suspect(call.args[0].toTensor());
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
  step.training_step = training_step;
  step.recorded = true;
  step.frame = current_frame();
  if (step.frame != nullptr) step.scope = step.frame->scope;
  const std::shared_ptr<Storage>& storage = storages[values];
  storage->last_use = step.serial;
  if (!counted && covers_storage(values)) storage->seen_as_result = step.serial;
  Value& value = step.outputs.emplace_back(std::move(values), storage, 0);
  step.opaque = !value.tensor.is_same(tensor) || tensor.is_complex();
  if (value.floating()) scanner.submit(value.tensor, value.ticket, stream);
  if (stream) value.tensor = at::Tensor();
  intake_.mark_done(step);
  submit(checked);
}

/// For a tensor that the program reads on the host.
void Session::check_if_suspect(const at::Tensor& tensor) {
  const Storage* storage = is_plain(tensor) ? storages.find(tensor) : nullptr;
  if (storage == nullptr || storage->seen_as_result > storage->last_write ||
      (storage->last_write < 0 && !storage->tainted()) || intake_.collectives.in_flight(*storage))
    return;
  if (storage->tainted() || !backlog.empty()) check(result_op(), tensor, {}, /*counted=*/false);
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

void Session::share(std::shared_ptr<SeenSites> captured) { builder.captured = std::move(captured); }

void Session::set_step(std::optional<int64_t> number) {
  if (!number) require_open("step");
  guarded("step", [&] {
    training_step = number.value_or(training_step + 1);
    builder.keep_history();
  });
}

void Session::begin_update(Optimizer stepping, const Tensors& weights) {
  guarded(stepping.name, [&] {
    optimizer = std::make_shared<const Optimizer>(stepping);
    weights_.reset();
    if (!weights.empty()) throw_if_capturing(weights[0]);
    weights_.emplace(weights);
  });
}

void Session::end_update(bool skipped) {
  guarded("optimizer", [&] {
    const auto stepped = std::exchange(optimizer, nullptr);
    const auto weights = std::exchange(weights_, std::nullopt);
    if (!weights || skipped) return;
    if (const auto updates = weights->updates()) {
      Step step(recorded_op(step_of(*stepped)));
      step.training_step = training_step;
      step.frame = current_frame();
      step.optimizer = stepped;
      analyzer.judge_updates(step, *updates);
    }
  });
}

void Session::name_modules(const Modules& model) {
  require_open("name_modules");
  guarded("name_modules", [&] { namer.set_model(model); });
}

void Session::record(std::string_view name, const at::Tensor& tensor, std::optional<void*> stream) {
  require_open("record");
  if (!tensor.defined()) throw Error(fmt::format("record('{}'): the tensor is undefined", name));
  for (const at::Tensor& part : plain_parts(tensor)) {
    if (!is_exact(part))
      guarded(name, [&] { check(recorded_op(name), part, stream, /*counted=*/true); });
  }
}

void Session::unobserved(std::string_view name, std::string_view reason) {
  guarded(name, [&] {
    if (name != kPackage || !std::exchange(package_seen_, true)) builder.unobserved(name, reason);
  });
}

void Session::warn(const std::string& warning) {
  guarded("warning", [&] { builder.warn(warning); });
}

void Session::mark_results(const Tensors& results, bool non_finite_numbers) {
  const Op& op = result_op();
  bool any_ours = false;
  bool any_strange = false;
  bool any_new = false;  // nothing else holds it, so it is no input or weight
  const auto mark = [&](const at::Tensor& tensor, bool alone) {
    const Storage* storage = storages.find(tensor);
    if (storage != nullptr && intake_.collectives.in_flight(*storage)) {
      any_ours = true;  // finish() reads it, if it can
      return;
    }
    if (has_no_values(tensor) || (is_exact(tensor) && (storage == nullptr || !is_plain(tensor))))
      return;
    if (!is_exact(tensor)) {
      // Memory from NumPy or from_blob is no op's work on any thread.
      const bool strange = is_plain(tensor) && tensor.numel() > 0 &&
                           storage_of(tensor)->resizable() &&
                           (storage == nullptr || (storage->last_write < 0 && !storage->filled));
      (strange ? any_strange : any_ours) = true;
      any_new |= strange && alone;
    }
    check(op, tensor, {}, /*counted=*/false);
    analyzer.returned(/*tensors=*/true, /*non_finite_numbers=*/false);
    if (analysis != nullptr && !is_exact(tensor)) analysis->result(tensor);
  };
  for (const at::Tensor& result : results) {
    // The function's result and this list are all that hold it.
    const bool alone = host() == nullptr && result.use_count() <= 2 && result.has_storage() &&
                       result.storage().use_count() == 1;
    for (const at::Tensor& part : plain_parts(result)) guarded(op.name, [&] { mark(part, alone); });
  }
  guarded(op.name, [&] {
    analyzer.returned(/*tensors=*/false, non_finite_numbers);
    if ((any_strange && !any_ours && builder.data.counts.ops > 0) || any_new)
      strange_result_ = true;
  });
}

/// What no op is going to read any more: the buffers of collectives, and the results.
void Session::check_what_is_left() {
  guarded("collective", [&] {
    if (!intake_.collectives.any()) return;
    analyze_all();  // which waits for those that run on the program's own streams
    for (const auto& [op, tensor, complete] : intake_.collectives.unread()) {
      if (complete) {
        check(*op, tensor, {}, /*counted=*/true);
      } else {
        builder.unobserved(op->name, "it had not finished when the watch ended; wait for it first");
      }
    }
  });
  guarded("late scans", [&] { analyze_all(); });
  guarded(result_op().name, [&] {
    if (stopped || scans_lost || analyzer.taints().cut_short) return;
    for (const at::Tensor& tensor : outliving_suspects(*this, /*only_watch=*/open_sessions == 1))
      check(result_op(), tensor, {}, /*counted=*/false);
    analyze_all();
  });
}

Report Session::finish() {
  if (owner_ == std::this_thread::get_id()) {
    if (!closed.exchange(true)) --open_sessions;
    return report_.emplace(only_unobserved("watch", "a finalizer ended it in the middle of an op"));
  }
  check_what_is_left();
  guarded("verdict", [&] {
    namer.settle();
    scanner.reading([&] { analyzer.finish(stopped || scans_lost); });
  });
  guarded("analysis", [&] {
    if (analysis != nullptr) analysis->finish();
    analyzer.origins.sweep(/*all=*/true);
  });
  Packages::search();
  const auto lock = lock_politely(mutex_);
  if (!closed.exchange(true)) {
    --open_sessions;
    namer.settle();
    packages.refresh();
    if (!package_seen_ && packages.may_have_run_unseen()) {
      builder.unobserved(kPackage,
                         std::string("one was loaded under the watch; ") + kInsidePackage);
    } else if (strange_result_ && !package_seen_) {
      builder.unobserved(result_op().name,
                         "no watched op wrote it; if another thread made it, attach that thread");
    }
    if (const std::atomic<bool>* flag = child_ran_; flag != nullptr && *flag)
      builder.unobserved("fork", "a forked child ran ops; start a watch there, and merge them");
    if (passed_through_ && passed_through_->first == builder.data.counts.ops)
      builder.warn(passed_through_->second);
    weights_.reset();
    backlog.clear();
    storages.clear();
    report_ = builder.close();
    namer.set_model({});
  }
  return report_.value();
}

void Session::forking() {
  // Python's watches get a report from each child.
  if ((host() != nullptr && analysis == nullptr) || closed || child_ran_ != nullptr) return;
  void* shared = mmap(nullptr, sizeof(std::atomic<bool>), PROT_READ | PROT_WRITE,
                      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) return;
  std::atomic<bool>* none = nullptr;
  if (!child_ran_.compare_exchange_strong(none, new (shared) std::atomic<bool>(false)))
    munmap(shared, sizeof(std::atomic<bool>));
}

void Session::forked(std::vector<std::atomic<bool>*>& flags) {
  std::construct_at(&mutex_);
  owner_ = std::thread::id();
  has_news = false;
  const bool was_open = !closed.exchange(true);
  if (was_open) --open_sessions;
  if (!was_open && report_) return;
  if (child_ran_ != nullptr) flags.push_back(child_ran_);
  std::construct_at(
      &report_,
      only_unobserved("fork", "a watch does not go on in a forked child; start a new one there"));
}

void Session::deliver() {
  if (owner_ == std::this_thread::get_id() || !has_news.exchange(false)) return;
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
