#pragma once

#include <list>
#include <span>

#include "hook/namer.h"
#include "scan/summary.h"
#include "scan/tensor.h"
#include "verdict/ledger.h"

namespace halfwatch::detail {

/// Follows suspect values from op to op, in the order the ops ran, and judges them where they end.
/// docs/findings.md states the rules. Not thread-safe.
class Judge {
 public:
  Judge(const Options& options, Ledger& ledger, Scanner& scanner, const Namer& namer)
      : options_(options), ledger_(ledger), scanner_(scanner), namer_(namer) {}

  /// The step's statistics must have arrived.
  void judge(Step& step);

  // An op whose operands are in the clear, and whose one output is in mid range, needs only
  // begin().
  static bool in_the_clear(const Storage& storage) {
    return !storage.taint && !(storage.stats && non_finite(*storage.stats) > 0);
  }
  [[nodiscard]] bool mid_range(const Stats& stats, at::ScalarType dtype) const {
    return non_finite(stats) + stats.zeros == 0 && peak(stats) < limits(dtype).max * near_miss_;
  }
  void begin(int64_t serial) {
    last_op_threw_ = false;
    if (!tainted_.empty()) retire_dead(serial);
  }

  /// For an op that makes only booleans, which has no number (comparisons.cpp).
  static void tested(const Step& step);
  /// For an op that threw, once all earlier steps are judged (thrown.cpp).
  void thrown(Step& step, std::string_view message);
  /// For a step whose one input leaves the watch, or was given to Watch::record.
  void result(Step& step);
  /// Judges what nothing has consumed.
  void finish();

  /// An origin at this step (origin.cpp). A brief one costs no scan and no copy of an operand.
  std::shared_ptr<Origin> originate(Step& step, Kind kind, std::string reason, bool brief = false);
  void convict(const std::shared_ptr<Origin>& origin, std::vector<Record> trail,
               std::string_view effect);
  void note_near_miss(Step& step, double largest, const Limits& format);

 private:
  using TaintPtr = std::shared_ptr<Taint>;
  using Wide = std::vector<at::Tensor>;

  /// An operand that holds a suspect value.
  struct Carrier {
    Value* value;
    TaintPtr taint;
    Stats stats;
  };
  using Carriers = c10::SmallVector<Carrier, 2>;

  // judge.cpp: the way through.
  void examine(Step& step, Carriers& carriers, std::span<TaintPtr> taints);
  void remember(Step& step, Value& output, TaintPtr taint);
  void overwrite_taint(Step& step, Value& output);
  static void hold(const TaintPtr& taint);
  void retire(Storage& storage, bool alive);
  void release(const Taint& taint);
  void retire_dead(int64_t serial);

  // operands.cpp: what went in.
  static const Stats* known(const Value& input);
  const Stats* measure(Step& step, Value& input, bool afresh = false);
  static void note_outside(const Value& input);
  Carriers find_carriers(Step& step, bool spoiled);
  TaintPtr taint_from_outside(Step& step, Value& input, const Stats& stats);
  Wide replay(Step& step, const Carriers& carriers = {});
  bool held_by_plan(const Step& step, const Value& output);
  void keep_shadow(Taint& taint, const at::Tensor& narrow, const at::Tensor& wide);

  // suspects.cpp: what is born.
  TaintPtr born(Step& step, Value& output, bool infinite_operands);
  TaintPtr born_of_pole(Step& step, Value& output, bool infinite_operands);
  TaintPtr overflowed(Step& step, Value& output, const at::Tensor& wide, Taint::Form form);
  TaintPtr finite_suspect(Step& step, Value& output);
  TaintPtr lost_to_zero(Step& step, Value& output, std::optional<double> flushed_scalar);
  TaintPtr collapsed(Step& step, Value& output, const at::Tensor& wide);
  std::shared_ptr<Origin> flush_origin(Step& step, Value& output);

  // consumers.cpp: how it goes on or ends.
  TaintPtr pass_on(Step& step, Value& output, Carriers& carriers);
  TaintPtr absorb(Step& step, Carriers& carriers);
  bool settled_by_table(Step& step, Carrier& carrier, TaintPtr& next);
  TaintPtr absorb_by_replay(Step& step, Value& output, Carriers& open);
  static double true_product(const Step& step, const Value& zeroed, double lost);
  TaintPtr absorb_by_records(Step& step, Value& output, Carrier& carrier);
  TaintPtr convict_here(Step& step, const Carrier& carrier, std::string_view effect);
  static TaintPtr continued(const Step& step, const Carrier& carrier, Taint::Form form,
                            const Stats& stats);

  // origin.cpp
  TensorSummary describe_operand(Step& step, Value& input, bool brief = false);
  std::optional<Snapshot> snapshot(Step& step);

  const Options& options_;
  Ledger& ledger_;
  Scanner& scanner_;
  const Namer& namer_;
  std::list<std::shared_ptr<Storage>> tainted_;
  double near_miss_ = std::exp2(-options_.near_miss_bits);
  size_t retire_at_ = 0;
  int64_t shadow_bytes_ = 0;
  bool last_op_threw_ = false;
};

/// How a narrow result departs from the wide one. Both are finite where it matters.
struct Deviation {
  bool wrong = false;           // off by more than rounding, against the largest value of its row
  bool wrong_non_zero = false;  // the same, in an element that is not zero
  bool zeroed = false;          // some element is zero and should not be
  bool lost = false;            // one of those would have fitted, and is not tiny in its row
  double largest_zeroed = 0;
};
Deviation deviation(const at::Tensor& narrow, const at::Tensor& wide);

/// "mean -> rsqrt (op 415): " and the effect.
std::string chain(const std::vector<Record>& trail, std::string_view effect);

/// The wide counterpart of an output, or an undefined tensor.
at::Tensor counterpart(const std::vector<at::Tensor>& wide, const Value& output);

/// The first scalar argument that the dtype would flush to zero.
std::optional<double> flushed_scalar(const Step& step, const Limits& format);

}  // namespace halfwatch::detail
