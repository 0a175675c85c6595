#pragma once

#include <halfwatch/options.h>

#include <deque>

#include "verdict/damage.h"

namespace halfwatch::detail {

/// Detects suspect values, follows them from op to op in the order the ops ran, and settles them.
/// docs/findings.md states the rules. Not thread-safe.
class Judge {
 public:
  Judge(const Options& options, Verdicts& verdicts, Scanner& scanner, const Namer& namer,
        bool shortcuts);

  /// The step's statistics must have arrived. A failure leaves the step's suspects unsettled, and
  /// is thrown only after its writes are recorded.
  void judge(Step& step);

  // An op whose operands are in the clear, and whose one output is in mid range with no zeros
  // to explain, needs only begin().
  static bool in_the_clear(const Storage& storage) {
    return !storage.suspect() && !(storage.stats && non_finite(*storage.stats) > 0);
  }
  [[nodiscard]] bool mid_range(const Stats& stats, const Limits& format) const {
    return non_finite(stats) == 0 && peak(stats) < format.max * near_miss_;
  }
  void begin(int64_t serial) {
    cut_short_ = false;
    if (!listed_.empty()) [[unlikely]]
      retire_dead(serial);
  }

  /// Sets `mask` in the step's values, for an analysis that sees the step before it is judged.
  void trace(Step& step);
  /// For an op that threw, once all earlier steps are judged. Returns whether it found the cause.
  bool thrown(Step& step, std::string_view message);
  /// Judges what nothing has consumed. `cut_short` if the ops that would have never got to run.
  void finish(bool cut_short = false);

  void note_near_miss(Step& step, const Value& output, double largest, const Limits& format);
  /// Opens a case with the operands' statistics in it.
  Lead open(Step& step, const Value* output, Diagnosis diagnosis);

  Docket docket;

 private:
  /// An operand that holds a suspect value, and the statistics of what it views.
  struct Carrier {
    [[nodiscard]] c10::SmallVector<Suspect*, 2> suspects() const {
      c10::SmallVector<Suspect*, 2> present;
      if (marked) present.push_back(marked.get());
      if (damage) present.push_back(damage.get());
      return present;
    }

    Value* input;
    Stats stats;
    std::shared_ptr<Damage> damage;
    std::shared_ptr<Marked> marked;
  };
  using Carriers = c10::SmallVector<Carrier, 2>;
  struct Found {
    std::shared_ptr<Damage> damage;
    std::shared_ptr<Marked> marked;
    Stats blamed;  // of the operand that the mark came from
  };

  void record(const Step& step, const Value& output, Found found);

  // carriers.cpp
  Carriers find_carriers(Step& step);
  void suspect_outside(Step& step, Carrier& carrier);

  // follow.cpp
  void examine(Step& step, Value& output, const Carriers& all, Found& found);
  void follow_marked(Step& step, const Value& output, const Carrier& carrier, const Marked& marked,
                     Found& found);
  void mark_singular(Step& step, const Value& output, bool replayed, Found& found,
                     const Place* inside = nullptr);

  // settle.cpp
  std::shared_ptr<Damage> follow_damage(Step& step, Value& output, const Carriers& carriers,
                                        const Signs& signs, Found& found);
  bool settle_by_bound(Step& step, const Value& output, Damage& damage);
  void adopt_bound(Step& step, const Value& output, Damage& damage);
  Lead open_flush(Step& step, const Value& output, const Signs& signs, bool routine);
  void settle_by_replay(Step& step, Value& output, Damage& damage, Found& found);
  void do_without_replay(Step& step, Value& output, const Carriers& carriers, const Signs& signs,
                         const NoReplay& failure, Found& found);
  void postpone(const std::shared_ptr<Damage>& damage);

  // results.cpp
  void check_gradients(Step& step, const Carriers& carriers);
  void convict_as_result(const Suspect& suspect, const Stats& stats);
  void judge_result(Step& step, const Carriers& carriers);
  void retire(Storage& storage, bool alive);
  void retire_dead(int64_t serial);

  const Options& options_;
  Scanner& scanner_;
  Means means_;
  double near_miss_ = std::exp2(-std::max(options_.near_miss_bits, options_.min_headroom_bits));
  std::vector<std::shared_ptr<Storage>> listed_;
  std::deque<std::weak_ptr<Damage>> recipes_;  // oldest first
  // Flushed tensors that no op has read. They count only if the watch is not told of the results.
  std::vector<Suspect> dropped_;
  bool results_known_ = false;
  size_t sweep_recipes_at_ = 0;
  size_t retire_at_ = 0;
  bool cut_short_ = false;  // by an op's exception, unless another op has run since
};

}  // namespace halfwatch::detail
