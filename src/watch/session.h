#pragma once

#include <halfwatch/watch.h>

#include <mutex>

#include "trace/by_storage.h"
#include "verdict/judge.h"
#include "watch/backlog.h"
#include "watch/collectives.h"
#include "watch/ledger.h"
#include "watch/packages.h"

namespace halfwatch::detail {

/// More work for a synchronous watch to do at each op. It is called under the watch's lock.
class Analysis {
 public:
  Analysis() = default;
  Analysis(const Analysis&) = delete;
  Analysis& operator=(const Analysis&) = delete;
  virtual ~Analysis() = default;

  virtual void before(Step& /*step*/) {}
  /// The outputs' statistics are there, and the step has not been judged. One that makes no
  /// floating-point values, such as a view, may have index 0.
  virtual void after(Step& step) = 0;
  /// For an op whose exception the watch itself cannot explain.
  virtual void thrown(Step& /*step*/, std::string_view /*message*/) {}
  virtual void result(const at::Tensor& /*tensor*/) {}
  /// After the watch's own verdicts.
  virtual void finish() {}
};

/// Throws Error, naming the option, unless all are sound.
void validate(const Options& options);

/// One watch: turns calls into steps, scans them, and hands them to the judge in order. A failure
/// of its own makes the op unobserved and never reaches the program.
class Session final : public Listener {
 public:
  explicit Session(Options options);

  void handle(Call& call, Proceed proceed) override;
  void returned(const Call& call) override;
  void threw(const Call& call, const std::exception& error) override;
  std::unique_ptr<Underway> begin(Call& call) override;
  void ran(Call& call, Proceed make_views) override;
  void released(const at::Tensor& buffer) override;
  void deliver() override;
  void defer(const std::exception_ptr& reaction) override;
  void forked() override;
  void unobserved(std::string_view name, std::string_view reason) override;
  void warn(const std::string& warning) override;

  /// Before the first op.
  void set_analysis(std::shared_ptr<Analysis> chosen);
  void name_modules(const Modules& model);
  /// With `stream`, the memory is the caller's and is read only now, on that stream.
  void record(std::string_view name, const at::Tensor& tensor, std::optional<void*> stream);
  void mark_results(const Tensors& results);
  /// Returns the same report every time, and leaves the news for deliver(). `cut_short` if the
  /// program was stopped in the middle of its work.
  Report finish(bool cut_short = false);

  // For analyses.
  const Options options;
  const bool shortcuts;
  Scanner scanner;
  Namer namer;
  Ledger ledger;
  Judge judge;

 private:
  template <class Fn>
  bool guarded(std::string_view op, const Fn& fn);
  void require_open(const char* function) const;

  /// Does all that an op needs if it is a routine one (routine.cpp). Else it records nothing, and
  /// may leave the output's statistics.
  bool routine(const Call& call, std::optional<Stats>& stats);
  /// The same for an op whose statistics come late: whether it has been put in the backlog as a
  /// Sketch, and whether the oldest op there was one and has proved routine.
  bool sketch(const Call& call);
  bool conclude_if_routine();
  /// An outside tensor is scanned early only if the op is about to overwrite it, could hide its
  /// Inf, or multiplies it by an fp8 cast, whose flushed values nearly always need a bound.
  static bool needs_first_scan(const Op& op, size_t position, const at::Tensor& input,
                               const Storage* storage) {
    constexpr int64_t kSmallTensor = 8192;  // norm statistics and the like
    if (storage != nullptr &&
        (storage->filled ||
         storage->first_scan == std::pair(input.storage_offset(), input.numel())))
      return false;
    return op.parameters[position].written || op.is(kTakesFp8) ||
           (input.numel() <= kSmallTensor && !op.is(kMixes | kAdds | kCopies));
  }

  struct RoutineOperands;
  bool add_routine_operand(const Op& op, const at::Tensor& input, size_t position,
                           RoutineOperands& found);
  const Storage* first_sight(const at::Tensor& outside);

  // intake.cpp
  static std::optional<at::ScalarType> autocast_dtype();
  static Fp16Sums fp16_sums_of(const Op& op, at::ScalarType output, c10::Device device);
  void adopt(const c10::IValue& filled);
  static std::optional<void*> stream_of(const Step& step) {
    return step.compiled ? step.frame->compiled->stream : std::nullopt;
  }
  static void throw_if_capturing(const at::Tensor& tensor, std::optional<void*> stream = {});
  void package_ran();
  void read_inputs(Step& step);
  void read_outputs(Step& step, const Call& call);
  void add_output(Step& step, const at::Tensor& tensor, size_t ordinal);
  void scan_outputs(Step& step);
  void mark_done(Step& step);

  // writes.cpp
  void before_write(Step& step);
  /// Before anything may happen to the tensor's storage.
  void save_for_keepers(const at::Tensor& tensor, std::optional<void*> stream = {});
  /// Judges the waiting steps that had better not get a copy of what is written.
  void judge_keepers(const Storage& storage, const Write& write);
  /// Calls `copy` where its copies come in order: on the stream of the op that is running.
  void copy_in_order(const at::Tensor& like, std::optional<void*> stream,
                     c10::function_ref<void()> copy);
  void copy_lent_memory(Step& step);

  class KernelStep;

  void surround(Call& call, Proceed proceed);
  void make_step(const Call& call, const std::optional<Stats>& scanned);
  /// Takes the step, since one that has been kept must be destroyed under the lock.
  void complete(StepPtr step, const Call& call, const std::optional<Stats>& scanned = {});
  void failed(Step& step, const Call& call, const std::exception& error);
  void check(const Op& op, const at::Tensor& tensor, std::optional<void*> stream, bool counted);

  // judging.cpp
  void submit(StepPtr step);
  void conclude(Step& step);
  /// Judges what has arrived, and waits until there is room to hold that many bytes.
  void catch_up(int64_t room = 0);
  void judge_all();
  void judge_while(c10::function_ref<bool()> due);

  std::mutex mutex_;
  bool may_be_routine_;
  std::shared_ptr<Analysis> analysis_;
  Storages storages_;
  Backlog backlog_;
  Collectives collectives_;
  Packages packages_;
  bool package_seen_ = false;
  std::vector<WeakStorage>
      untracked_inputs_;            // read while a package is loaded, and written by no op
  std::optional<c10::Device> gpu_;  // the one used last
  bool scans_lost_ = false;
  int64_t serial_ = 0;
  /// The last op that a foreign exception left, and the warning. Hooks throw those to steer the
  /// program, as checkpointing's do, so it is worth a word only if no op follows.
  std::optional<std::pair<int64_t, std::string>> passed_through_;
  std::exception_ptr deferred_;
  std::optional<Report> report_;
};

struct Access {
  static const std::shared_ptr<Session>& session(const Watch& watch) { return watch.session_; }
};

}  // namespace halfwatch::detail
