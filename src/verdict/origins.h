#pragma once

// Where each suspect value arose, the trail that it has left, and how its verdict stands.

#include <memory>
#include <variant>
#include <vector>

#include "naming/namer.h"
#include "trace/record.h"
#include "verdict/fix_trial.h"
#include "verdict/proof.h"

namespace halfwatch::detail {

struct Snapshot;

struct Origin {
  /// It only ever moves down this list, and may skip states. Only an OriginTable moves it.
  enum class State : uint8_t {
    open,
    pending,    // an op's output was wrong, which later ops may yet make harmless
    merged,     // it went into a fault or a trail that is blamed on another origin
    unsettled,  // one trail ended with no evidence
    postponed,  // an overflow of a backward pass did harm, and a GradScaler may yet catch it
    skipped,    // a GradScaler did
    reported,
  };

  [[nodiscard]] Kind kind() const { return kind_of(diagnosis.cause); }
  /// Whether what becomes of its values is only a consequence.
  [[nodiscard]] bool closed() const { return state >= State::postponed; }

  /// Moves it from the step, a fused kernel, to one of its ops. Does nothing for null.
  void place_at(const Place* inside, const Step& step);

  Diagnosis diagnosis;
  Record record;
  std::vector<OperandRecord> operands;
  CallStackPtr stack;
  std::vector<Record> trail;
  std::optional<Trial> trial;
  std::shared_ptr<const Snapshot> snapshot;
  State state = State::open;
  std::optional<Proof> proof;             // that the trail which was followed last has ended well
  Evidence basis = Evidence::statistics;  // of the claim that it arose here
  std::shared_ptr<Origin> merged_into;
  Obstacle obstacle = Obstacle::operand_lost;
  const Op* obstructed_at = nullptr;
  bool minor = false;  // a few flushed elements, as in any healthy layer: not worth a note
  bool excluded = false;
  bool tracked = false;
};
using OriginPtr = std::shared_ptr<Origin>;

/// An origin and one trail from it.
class Provenance {
 public:
  Provenance() = default;
  explicit Provenance(OriginPtr origin) : origin_(std::move(origin)) {}

  explicit operator bool() const { return origin_ != nullptr; }
  Origin* operator->() const { return origin_.get(); }
  [[nodiscard]] const OriginPtr& origin() const { return origin_; }

  /// The trail, one op longer.
  [[nodiscard]] Provenance through(const Step& step, const std::optional<Trial>& trial = {}) const;
  /// With `or_mapped`, pointwise ops count too.
  [[nodiscard]] bool only_copied(bool or_mapped = false) const;
  /// Gives the origin this trail, and what has been tried along it.
  void write_trail() const;

 private:
  struct Hop {
    std::shared_ptr<const Hop> before;
    Record record;
    std::optional<Trial> trial;
    int length;
  };

  OriginPtr origin_;
  std::shared_ptr<const Hop> last_;
};

// What a rule can say of a trail.
struct Carry {};  // it goes on, and may do harm
struct Clear {
  Proof proof;
  Ending ending;
  bool with_trail = false;  // the note shows it
};
struct Pending {
  Ending ending;
};
struct Fault {
  Ending ending;
  bool now = false;  // not even an overflow of a backward pass waits for a GradScaler
};
struct Merged {
  OriginPtr into;
};
struct Unknown {
  const Op* at;
  Obstacle obstacle;
};

struct Outcome {
  Provenance of;
  std::variant<Carry, Clear, Pending, Fault, Merged, Unknown> is;
};
using Outcomes = std::vector<Outcome>;

/// What shows in the step's output, or with a null step in a tensor that nothing read.
Ending ending(Effect effect, Evidence evidence, const Step* step, const Stats& stats = {});
Clear cleared(const Proof& proof, Effect effect, const Step* step);

/// Takes the verdicts.
class Verdicts {
 public:
  /// It is reported, or has no trail left that could change its state.
  virtual void add(const OriginPtr& origin) = 0;
  /// Null unless findings are captured.
  virtual std::shared_ptr<const Snapshot> snapshot(const Step& step) = 0;

 protected:
  ~Verdicts() = default;
};

/// The origins that are not settled yet. commit() is all that changes how one stands.
class OriginTable {
 public:
  OriginTable(Verdicts& verdicts, const Namer& namer) : verdicts_(verdicts), namer_(namer) {}

  /// An origin that is in no table yet. The operands are described from the records, with no scan.
  [[nodiscard]] Provenance describe(const Step& step, const Value* output, Diagnosis diagnosis,
                                    bool minor = false) const;

  /// `step` is what a capture shows of an origin that has none of its own.
  void commit(const Outcomes& outcomes, const Step* step = nullptr);
  /// Hands on the origins that no trail holds any more, or all. One with no proof is unsettled.
  void sweep(bool all = false);
  /// A GradScaler has found Inf or NaN at that step. With null, none is going to.
  void end_postponement(const Step* skipping);

  /// The latest Inf or NaN that came out of an op that autograd recorded. What such an op saves for
  /// the backward pass may be made inside it, where no watch sees it written.
  struct {
    Provenance provenance;
    Stats stats;
    int64_t training_step = 0;
  } saved_for_backward;

 private:
  void apply(const Provenance& of, const Carry& outcome);
  void apply(const Provenance& of, const Clear& outcome);
  void apply(const Provenance& of, const Pending& outcome);
  void apply(const Provenance& of, const Fault& outcome);
  void apply(const Provenance& of, const Merged& outcome);
  void apply(const Provenance& of, const Unknown& outcome);

  Verdicts& verdicts_;
  const Namer& namer_;
  std::vector<OriginPtr> open_;
  std::vector<OriginPtr> postponed_;
  size_t sweep_at_ = 0;
};

}  // namespace halfwatch::detail
