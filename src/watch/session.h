#pragma once

#include <halfwatch/watch.h>

#include <mutex>
#include <thread>

#include "watch/intake.h"
#include "watch/weight_sample.h"

namespace halfwatch::detail {

/// Throws Error, naming the option, unless all are sound.
void validate(const Options& options);

/// The stand-in for an op under which a result is checked.
const Op& result_op();

/// One watch: turns calls into steps, and hands them to its pipeline under one lock. A failure of
/// its own makes the op unobserved and never reaches the program.
class Session final : public Listener, public Pipeline {
 public:
  explicit Session(const Options& chosen);
  ~Session() override;

  void handle(Call& call, Proceed proceed) override;
  void returned(const Call& call) override;
  void threw(const Call& call, const std::exception& error) override;
  std::unique_ptr<Underway> begin(Call& call) override;
  void ran(Call& call, Proceed make_views) override;
  void released(const at::Tensor& buffer) override;
  void deliver() override;
  void defer(const std::exception_ptr& reaction) override;
  void viewed(const at::Tensor& operand, const at::Tensor& view) override;
  void taken_out(const at::Tensor& tensor) override;
  void forking() override;
  void forked(std::vector<std::atomic<bool>*>& flags) override;
  void unobserved(std::string_view name, std::string_view reason) override;
  void warn(const std::string& warning) override;

  /// Before the first op.
  void set_analysis(std::shared_ptr<Analysis> chosen);
  void share(std::shared_ptr<SeenSites> captured);

  void name_modules(const Modules& model);
  /// With no number, the next one.
  void set_step(std::optional<int64_t> number);
  void begin_update(Optimizer stepping, const Tensors& weights);
  void end_update(bool skipped);
  /// With `stream`, the memory is the caller's and is read only now, on that stream.
  void record(std::string_view name, const at::Tensor& tensor, std::optional<void*> stream);
  void mark_results(const Tensors& results, bool non_finite_numbers = false);
  bool has_written(const at::Tensor& tensor);
  void forget(const at::Tensor& tensor);
  /// Returns the same report every time, and leaves the news for deliver().
  Report finish();

  std::atomic<bool> stopped{false};  // the program was, in the middle of its work

 private:
  class KernelStep;

  template <class Fn>
  bool guarded(std::string_view op, const Fn& fn);
  void require_open(const char* function) const;
  void package_ran();
  void note(const Call& call);
  void check_if_suspect(const at::Tensor& tensor);
  void check_what_is_left();
  void surround(Call& call, Proceed proceed);
  void make_step(const Call& call, const std::optional<Stats>& scanned);
  /// Takes the step, since one that has been kept must be destroyed under the lock.
  void complete(StepPtr step, const Call& call, const std::optional<Stats>& scanned = {});
  void failed(Step& step, const Call& call, const std::exception& error);
  void check(const Op& op, const at::Tensor& tensor, std::optional<void*> stream, bool counted);

  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;  // of the lock; a finalizer may call the watch from under it
  std::atomic<std::atomic<bool>*> child_ran_{nullptr};  // in memory that forked children share
  Intake intake_{*this};
  std::optional<WeightSample> weights_;  // from before the step of `optimizer`
  bool package_seen_ = false;
  bool strange_result_ = false;  // no watched op wrote it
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
