#pragma once

#include <deque>

#include "verdict/propagate.h"

namespace halfwatch::detail {

/// Puts taints on storages, and says what has become of those that no op is going to read.
class TaintTable {
 public:
  TaintTable(Scanner& scanner, ReplayBudget& budget) : scanner_(scanner), budget_(budget) {}

  [[nodiscard]] bool empty() const { return listed_.empty(); }

  /// Records the step's write of that output, which holds `flow`.
  void write(const Step& step, const Value& output, Flow flow, Outcomes& outcomes);
  /// Makes the oldest deferred replays let go, until what is kept fits beside `held` bytes.
  void trim(int64_t held);
  /// A taint that no op has consumed may be a result. `alive` if the program still has the storage.
  void retire(Storage& storage, bool alive, Outcomes& outcomes);
  /// The storages that died before the step with that serial.
  void retire_dead(int64_t serial, Outcomes& outcomes);
  void retire_all(Outcomes& outcomes);

  /// Those that are alive.
  [[nodiscard]] std::vector<const Storage*> tainted_storages() const;
  /// Whether all of it, if the program holds it, could be at fault.
  [[nodiscard]] bool may_be_wrong(const Storage& storage) const;

  bool results_known = false;
  bool non_finite_returned = false;  // as plain numbers, which were read from some tensor's memory
  bool cut_short = false;            // by an op's exception, unless another op has run since

 private:
  void write_part(const Step& step, const Value& output, Flow flow, Outcomes& outcomes);
  std::optional<Proof> not_a_result(const Taint& taint, Storage& storage, bool alive);
  void retire(const ShadowTaint& taint, Storage& storage, bool alive, Outcomes& outcomes);
  void defer(const std::shared_ptr<ShadowTaint>& taint);

  Scanner& scanner_;
  ReplayBudget& budget_;
  std::vector<std::shared_ptr<Storage>> listed_;
  std::deque<std::weak_ptr<ShadowTaint>> deferred_;  // oldest first
  // Flushed tensors that no op has read. They count only if the watch is not told of the results.
  std::vector<Taint> dropped_;
  std::optional<Taint> last_gone_;  // the latest Inf or NaN in a tensor that has died
  size_t sweep_deferred_at_ = 0;
  size_t retire_at_ = 0;
};

Fault in_result(const Provenance& provenance, const Stats& stats);

}  // namespace halfwatch::detail
