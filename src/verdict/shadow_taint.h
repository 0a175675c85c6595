#pragma once

// Suspects that are followed by their true values.

#include "shadow/marks.h"
#include "verdict/detect.h"
#include "verdict/stats_taint.h"

namespace halfwatch::detail {

/// As Range has them.
struct Bound {
  double error = 0;
  double small = 0;
};

/// The most that the op's own zeros and subnormals can have lost.
Bound own_bound(const Signs& signs);

/// What the replays of one watch share.
struct ReplayBudget {
  ReplayBudget(int64_t bytes, bool shortcuts, int64_t dense_from)
      : bytes(bytes),
        patches(bytes),
        operands(bytes),
        shortcuts(shortcuts),
        dense_from(dense_from) {}

  int64_t bytes;
  Budget patches;
  Budget operands;
  bool shortcuts;
  int64_t dense_from;
};

/// The elements of a storage that one origin is to blame for.
struct Source {
  Provenance provenance;
  Harm harm = Harm::none;
  int64_t count = 0;
  double error = 0;  // their sum
  bool non_finite = false;
  bool only_zeros_harmed = true;
  bool collapsed = false;
  Sample sample{};
  std::vector<int64_t> parts{};  // the first few that hold any, for trials
  std::optional<Trial> trial{};
};
using Sources = c10::SmallVector<Source, 1>;

/// How many of them have the source's origin.
inline int64_t count_of(const Source& source, const Sources& among) {
  return std::ranges::count(among, source.provenance.origin(),
                            [](const Source& one) { return one.provenance.origin(); });
}

/// Single elements of an output, as Replayer::Tile has them.
struct Replayed {
  std::vector<int64_t> offsets;
  std::vector<double> actual;
  std::vector<double> wide;
  std::vector<double> truth;
  std::vector<double> row_peaks;
};

/// The elements of one storage that are not what they would be, had all values been in range. Their
/// true values are patches, which a deferred replay works out when they are first asked for. Its
/// members throw NoReplay, and need a NoHookGuard around them.
class ShadowTaint : public Taint {
 public:
  /// The places in `sources` of what the op itself did. Those of its operands follow.
  enum Own : uint8_t { kFlushed, kOverflowed, kInherited };

  using Open = c10::function_ref<Provenance(Own, const Source&)>;

  /// Whom an operand's elements are put down to, and the parts that read them.
  struct Candidate {
    size_t input;
    Provenance provenance;
    std::optional<uint16_t> source{};  // absent for all of the operand's
    std::optional<Parts> parts{};
  };

  struct DeferredReplay {
    const Step* step;
    size_t output;
    Signs signs;
    c10::SmallVector<std::shared_ptr<ShadowTaint>, 3> operands;  // null for an untainted one
    std::vector<Candidate> candidates{};
    std::vector<size_t> expected{};  // the inputs whose infinities the program has tested for
    std::shared_ptr<Step> kept{};
    std::optional<Bound> carried{};      // of what the operands bring
    std::optional<Parts> unexplained{};  // the parts with Inf or NaN that read none
    std::optional<Parts> waiting{};
    int pulls = 0;
    int64_t reworked = 0;   // what its readers have spent on it, in elements of a dense replay
    int64_t found_off = 0;  // and how many of those were off
    bool overdue_once = false;
    bool sparse_once = false;
    c10::SmallVector<std::pair<double, double>, 3> corrections{};  // to each operand, and its size
  };

  ShadowTaint(ReplayBudget& budget, at::ScalarType dtype, const Stats& stats)
      : Taint{{}, stats}, dtype(dtype), budget_(budget), charge_(budget.patches, this, 0) {}

  /// Makes that input of the deferred op one that holds `taint`.
  void add_operand(size_t input, const std::shared_ptr<ShadowTaint>& taint, const Sources& in_view);
  [[nodiscard]] const ReplayBudget& budget() const { return budget_; }
  /// The format at whose limit masks and clamps widen in a replay, if any do.
  [[nodiscard]] const Limits* widened_limit() const;
  [[nodiscard]] Replayer replayer() const;
  /// The parts of the op that can be off.
  Parts suspect_parts(Replayer& replayer);
  /// Replays them all. That makes it complete, if the patches fit the budget. `open` gives the
  /// provenance of what the op itself did, if that has none yet.
  void replay_all(Open open = nullptr, std::optional<Parts> suspects = {});
  /// Replays the parts that hold these elements. With `all`, no other element can be off.
  void replay_at(std::span<const int64_t> offsets, bool all, Open open);
  /// In place of replay_all(), for when no other element can be off and none is wrong.
  void adopt(const Replayed& elements, Open open);
  /// Replays a few parts, if that takes no other op, so that fixes are tried on them.
  void replay_a_sample();
  /// Of the operand that did the most damage, or of the one that seems worst.
  [[nodiscard]] Provenance inherited() const {
    return provenance_of(deferred->candidates[ranked()[0]]);
  }
  /// Lets the replay outlive the op's call.
  void keep_replay();

  /// Puts the true values in place of `values`. Returns whether any differ.
  bool correct(std::span<const int64_t> offsets, std::span<double> values);
  /// Whether its bound has grown from its operands', and no replay has measured it.
  [[nodiscard]] bool is_loose() const;
  /// Whether its true values are a gradient's that take more than one element-wise op to work out.
  [[nodiscard]] bool is_costly_gradient() const;
  /// At most so many elements are off.
  [[nodiscard]] double count() const { return complete ? patches_.size() : HUGE_VAL; }
  /// Only elements of these magnitudes can be off.
  [[nodiscard]] Magnitudes where() const;
  /// Of a complete taint: the places in the block that have patches, if it lies in runs.
  [[nodiscard]] std::optional<Places> patched(const Block& block) const;
  void mark(Marks off);
  /// Who is to blame for what is off in the view, or with null anywhere. Empty if nothing is.
  [[nodiscard]] Sources sources_in(const Value* view) const;
  /// For a tensor that goes where it cannot be followed: whether it is as good as its true values.
  /// With `summed`, that must hold for all the errors of a row together.
  std::optional<Proof> negligible_in(const at::Tensor& tensor, bool summed);
  /// The same storage after a write to a part of it, which brings `written` or no taint.
  static std::shared_ptr<ShadowTaint> overwritten(const std::shared_ptr<ShadowTaint>& old,
                                                  const Value& view,
                                                  const std::shared_ptr<ShadowTaint>& written,
                                                  Use of_the_rest);

  at::ScalarType dtype;  // in whose elements the offsets count
  Bound bound{HUGE_VAL, HUGE_VAL};
  Harm harm = Harm::none;
  int64_t wrong_since = 0;  // if there is harm: the op from which each on its way here has had some
  std::vector<Source> sources{kInherited};  // by the patches' numbers for them
  Stats singular;                           // the counts of Inf and NaN that fp64 gives too
  Sample singular_at;
  bool measured = false;  // a dense replay has given the bound
  bool surveyed = false;  // every part that can be off has been replayed
  bool complete = false;  // and the patches are all there is
  double stand_in = 0;    // if not 0, the least that its infinities can stand for
  double scale = 0;       // that its values are judged against, however small they all are
  /// If set, a clamp has cut values off at this format's limit. That is the program's own affair,
  /// unless they are then cast to it.
  const Limits* clipped_for = nullptr;
  /// If set, the bound leaves room for a wrong row, and this is why no replay could tell.
  std::optional<Unknown> doubt;
  std::optional<Marks> marks;  // if there are any, no other element is off
  std::optional<DeferredReplay> deferred;
  int depth = 0;  // of the replays that wait for one another

 private:
  [[nodiscard]] Provenance provenance_of(const Candidate& candidate) const;
  Provenance provenance_of(const Candidate& candidate, const Source& found,
                           Replayer& replayer) const;
  [[nodiscard]] std::vector<size_t> ranked() const;
  std::vector<Evaluator::Correction> corrections();
  void add(const Replayer::Tile& tile, Patches::Writer* writer);
  template <class Some>
  bool replay(Replayer& replayer, const Some& parts);
  void conclude(Replayer& replayer, Open open, bool fitted);
  void forget_replays();
  void open_sources(Replayer& replayer, Open open);
  void trace_sources(Replayer& replayer);
  void pull(std::span<const int64_t> offsets, std::span<const double> values);
  void apply_writes();

  ReplayBudget& budget_;
  Patches patches_;
  Budget::Charge charge_;
  std::optional<Budget::Charge> marks_charge_;
  Bound measured_;
  /// In place of a replay: writes to parts of the storage, which the patches do not have yet.
  std::vector<std::pair<std::optional<Layout>, std::shared_ptr<ShadowTaint>>> writes_;
  bool written_in_parts_ = false;
};

}  // namespace halfwatch::detail
