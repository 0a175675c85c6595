#pragma once

// Origins: where each suspect value arose, the trail that it has left, and how its case stands.

#include <memory>
#include <vector>

#include "core/diagnosis.h"
#include "naming/namer.h"
#include "trace/record.h"

namespace halfwatch::detail {

struct Snapshot;

struct Origin {
  /// A case only ever moves down this list, and may skip states.
  enum class State : uint8_t {
    open,
    acquitted,  // one trail ended well; another may not
    accused,    // an op's output was wrong, which the diagnosis tells of whatever convicts it later
    merged,     // it went into a fault or a trail that is blamed on another origin
    unsettled,  // one trail ended with no evidence
    postponed,  // an overflow of a backward pass did harm, and a GradScaler may yet catch it
    skipped,    // a GradScaler did
    convicted,
  };

  [[nodiscard]] Kind kind() const { return kind_of(diagnosis.cause); }
  /// Whether what becomes of its values is only a consequence.
  [[nodiscard]] bool closed() const { return state >= State::postponed; }
  /// Whether it is an overflow that has made an output wrong, and may yet be drowned.
  [[nodiscard]] bool reprieved() const {
    return state == State::accused && kind() != Kind::underflow;
  }

  Diagnosis diagnosis;
  Record record;
  std::vector<OperandRecord> operands;
  CallStackPtr stack;
  std::vector<Record> trail;
  std::shared_ptr<const Snapshot> snapshot;
  State state = State::open;
  Evidence basis = Evidence::statistics;  // of the claim that it arose here
  Obstacle obstacle = Obstacle::not_repeatable;
  const Op* obstructed_at = nullptr;
  bool routine = false;  // a few flushed elements, as in any healthy layer: not worth a note
  bool excluded = false;
};
using OriginPtr = std::shared_ptr<Origin>;

/// Takes the verdicts.
class Verdicts {
 public:
  virtual void convicted(const OriginPtr& origin) = 0;
  /// Acquitted, skipped or unsettled, and with no trail left that could change that.
  virtual void closed(const OriginPtr& origin) = 0;
  /// Null unless findings are captured.
  virtual std::shared_ptr<const Snapshot> snapshot(const Step& step) = 0;

 protected:
  ~Verdicts() = default;
};

/// An origin and one trail from it. The case is closed when its last lead is gone.
class Lead {
 public:
  Lead() = default;
  Lead(OriginPtr origin, Verdicts& verdicts);

  explicit operator bool() const { return case_ != nullptr; }
  Origin* operator->() const { return case_->origin.get(); }
  [[nodiscard]] const OriginPtr& origin() const { return case_->origin; }

  /// The trail, one op longer. `in_range` if that op's true result fits its format.
  [[nodiscard]] Lead through(const Step& step, bool in_range = false) const;
  [[nodiscard]] bool only_copied() const;

  /// Moves the origin from the step, a fused kernel, to one of its ops. Does nothing for null.
  void place_at(const Place* inside, const Step& step) const;

  /// Changes nothing once the case has gone further.
  void acquit(const Step& step, Effect effect, Evidence evidence) const;
  /// The first obstacle is the one that a report gives, should the case end unsettled.
  void obstruct(const Op& at, Obstacle obstacle) const;
  void unsettle(const Op& at, Obstacle obstacle) const;

 private:
  friend class Docket;

  struct Case {
    ~Case();
    OriginPtr origin;
    Verdicts* verdicts;
  };
  struct Hop {
    std::shared_ptr<const Hop> before;
    Record record;
    bool in_range;
    int length;
  };

  std::shared_ptr<Case> case_;
  std::shared_ptr<const Hop> last_;
};

/// Opens cases and convicts.
class Docket {
 public:
  Docket(Verdicts& verdicts, const Namer& namer) : verdicts_(verdicts), namer_(namer) {}

  /// The operands are described from the records, with no scan.
  Lead open(const Step& step, const Value* output, Diagnosis diagnosis, bool routine = false);
  /// With `now`, not even an overflow of a backward pass waits for a GradScaler.
  void convict(const Lead& lead, Outcome outcome, bool now = false);
  /// Notes the first wrong output. If no conviction follows, later ops have made it harmless.
  static void accuse(const Lead& lead, Outcome outcome);
  [[nodiscard]] bool any_convicted() const { return any_convicted_; }
  /// The trail goes on under another origin. One that is accused cannot be cleared any more.
  void merge(const Lead& lead);
  /// Acquits with the trail in the note, even of a routine origin.
  static void note(const Lead& lead, Outcome outcome);
  /// The zeros of a norm's scale show best in what it scales, if that is the next op.
  static void extend(const Lead& lead, const Step& step, const Stats& stats);
  /// A routine origin has no capture of its own, so it takes the op at which it does harm.
  void capture(const Lead& lead, const Step& step);

  /// A GradScaler has found Inf or NaN, and will skip the step.
  void skip_step(const Step& step);
  /// No GradScaler is going to.
  void convict_postponed();

 private:
  static void write_trail(const Lead& lead);

  Verdicts& verdicts_;
  const Namer& namer_;
  std::vector<Lead> postponed_;
  bool any_convicted_ = false;
};

/// A fault that shows in the step's output, or with a null step in a tensor that nothing read.
Outcome fault(Effect effect, Evidence evidence, const Step* step, const Stats& stats);

}  // namespace halfwatch::detail
