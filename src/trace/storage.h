#pragma once

// What the watch knows of each storage. Every write is recorded here, and nowhere else.

#include <c10/util/SmallVector.h>

#include <memory>
#include <optional>
#include <vector>

#include "core/op.h"
#include "core/summary.h"
#include "core/thresholds.h"
#include "trace/by_storage.h"

namespace halfwatch::detail {

struct Damage;
struct Marked;
struct Step;

/// The op that took a tensor's values down from a wider dtype, if any did.
struct Narrowed {
  const Op* by = nullptr;
  int64_t index = 0;
};

/// The part of a storage that a tensor views, as far as its records need to know.
struct Extent {
  at::ScalarType dtype = at::ScalarType::Undefined;
  bool whole = false;  // it covers its storage
  int64_t offset = 0;
  int64_t numel = 0;
};

/// What an output inherits from its op and operands.
struct Provenance {
  Narrowed narrowed;
  bool mask = false;
  bool unwritten = false;
};

struct Storage {
  explicit Storage(WeakStorage weak) : weak(std::move(weak)) {}

  /// As the op runs.
  void begin_write(const Op& op, int64_t serial, bool whole) {
    last_write = std::max(last_write, serial);
    filled = !op.is(kCollective) && (filled || whole);
    first_scan = {-1, -1};
  }

  /// As the op is judged, which on a GPU is later.
  void end_write(const Op& op, int64_t index, const Extent& view, const std::optional<Stats>& seen,
                 const Provenance& from) {
    writer = &op;
    writer_index = index;
    narrowed = from.narrowed;
    mask = from.mask || (mask && !view.whole);
    received = op.is(kCollective) || (received && !view.whole);
    // Bytes that are copied into it may be garbage as well.
    if (!c10::isIntegralType(view.dtype, /*includeBool=*/true))
      unwritten = from.unwritten ? view.numel : view.whole ? 0 : unwritten - view.numel;
    scanned = view;
    stats = seen;
  }

  /// Whatever is written next has nothing to do with what it holds.
  void released() {
    mask = false;
    narrowed = {};
  }

  /// For a scan of a tensor that no watched op wrote. Its huge values are a mask if it holds
  /// nothing but those and zeros.
  void scanned_outside(const Extent& view, const Stats& seen);

  /// Statistics of the view, or of a finite storage that it is part of, without a scan.
  [[nodiscard]] const Stats* known(const Extent& view) const {
    if (!stats || scanned.dtype != view.dtype) return nullptr;
    const bool same = scanned.numel == view.numel && scanned.offset == view.offset &&
                      (scanned.whole || last_write < 0);
    return same || (scanned.whole && non_finite(*stats) == 0) ? &*stats : nullptr;
  }

  [[nodiscard]] bool suspect() const { return damage || marked; }

  WeakStorage weak;  // also keeps the address from being used again

  // Kept up to date as ops run.
  int64_t last_write = -1;  // a Step::serial
  int64_t last_use = -1;
  int64_t made_at = -1;  // by a watched op, unless it has been written in part since, as a cache is
  std::pair<int64_t, int64_t> first_scan{-1, -1};    // the offset and size of the view scanned
  c10::SmallVector<std::weak_ptr<Step>, 3> keepers;  // steps that may yet read what it holds now
  std::pair<int64_t, int64_t> sketches{};  // the stretch of the backlog in which more may be
  const std::string* weight =
      nullptr;                 // its name, if it is lent memory in which a package keeps one
  bool probabilities = false;  // on a GPU, it holds a softmax's results
  bool filled = false;         // a watched op wrote all of it, or it came from `empty`

  // Kept up to date as ops are judged.
  bool mask = false;      // its huge values and infinities were put there on purpose
  bool excluded = false;  // its writer was not scanned
  bool received = false;  // its writer was a collective
  bool gradient = false;  // a GradScaler has checked it
  bool listed = false;    // the judge knows that it may hold a suspect
  const Op* writer = nullptr;
  int64_t writer_index = 0;
  Narrowed narrowed;
  int64_t unwritten = 0;  // if positive, about how many elements are as `empty` left them
  Extent scanned;         // the view written or scanned last
  std::optional<Stats> stats;
  std::shared_ptr<Damage> damage;
  std::shared_ptr<Marked> marked;
};

using Storages = ByStorage<Storage>;

/// Works out an output's provenance, one operand at a time. This is the one definition of a mask:
/// huge values that came from a literal, from an outside tensor of only such values and zeros, or
/// from another mask. A fused kernel's Estimate holds it to that, instruction by instruction.
class Lineage {
 public:
  Lineage(const Op& op, int64_t index, at::ScalarType output) : own_{&op, index}, output_(output) {}

  [[nodiscard]] at::ScalarType output() const { return output_; }

  /// Whether statistics leave room for a mask. If not, the operands need not be scanned for one.
  static bool may_be_mask(const Stats& stats) {
    return peak(stats) >= kMaskMagnitude || infinite(stats) > 0;
  }
  /// Whether a mask in the operand at `position` is still one in the output.
  static bool passes_mask(const Op& op, size_t position) {
    return !op.is(kMixes | kNormalizes) || (op.is(kAddsBias) && position == 0);
  }

  void add(at::ScalarType dtype, int64_t rank, size_t position, const Storage* storage) {
    if (dtype != output_) [[unlikely]] {
      if (rank > 0 && c10::elementSize(dtype) > c10::elementSize(output_)) found_.narrowed = own_;
    } else if (found_.narrowed.by == nullptr && storage != nullptr) {
      found_.narrowed = storage->narrowed;
    }
    if (storage == nullptr) return;
    found_.mask |= storage->mask && passes_mask(*own_.by, position);
    found_.unwritten |= storage->unwritten > 0 && own_.by->is(kCopies);
  }

  /// `scalars()` gives the op's numeric arguments.
  template <class Scalars>
  [[nodiscard]] Provenance result(const std::optional<Stats>& stats, const Scalars& scalars) const {
    Provenance found = found_;
    found.mask = false;
    if (stats && may_be_mask(*stats)) [[unlikely]]
      found.mask = makes_mask(*stats, scalars());
    return found;
  }

 private:
  [[nodiscard]] bool makes_mask(const Stats& stats, c10::ArrayRef<double> scalars) const;

  Narrowed own_;
  at::ScalarType output_;
  Provenance found_;
};

}  // namespace halfwatch::detail
