#pragma once

// What the watch knows of each storage. Every write is recorded here, and nowhere else.

#include <c10/util/SmallVector.h>

#include <memory>
#include <optional>
#include <vector>

#include "core/summary.h"
#include "core/thresholds.h"
#include "ops/op.h"
#include "trace/by_storage.h"

namespace halfwatch::detail {

class ShadowTaint;
struct StatsTaint;
struct Step;

/// The op that took a tensor's values down from a wider dtype, if any did.
struct Narrowed {
  const Op* by = nullptr;
  int64_t index = 0;
};

/// What an output inherits from its op and operands.
struct Lineage {
  /// For each operand, with null for one that has no record.
  void add(const Op& op, int64_t index, at::ScalarType output, at::ScalarType dtype, int64_t rank,
           size_t position, const Lineage* operand) {
    const Handling handling = op.parameters[position].handling;
    if (dtype != output) {
      const bool wider =
          c10::isFloatingType(dtype) && c10::elementSize(dtype) > c10::elementSize(output);
      if (rank > 0 && wider) narrowed = {&op, index};
    } else if (narrowed.by == nullptr && operand != nullptr) {
      narrowed = operand->narrowed;
    }
    if (dtype == at::kBool || (operand != nullptr && operand->masked_zeros))
      masked_zeros |= op.is(kCopies | kProduct);
    if (operand == nullptr) return;
    masked_zeros |= operand->mask && handling.any(Handling::absorbs);
    gradient |= operand->gradient;
  }

  Narrowed narrowed{};
  double unmasked = HUGE_VAL;  // no value that is not a mask's is larger
  /// Its huge values and infinities were put there on purpose. They come from a literal, from an
  /// outside tensor that looks like a mask, or from another mask.
  bool mask = false;
  bool masked_zeros = false;  // a mask or a boolean has put zeros there
  bool gradient = false;      // a loss scale would scale it
};

/// Whether statistics leave room for a mask.
inline bool may_be_mask(const Stats& stats) {
  return peak(stats) >= kMaskMagnitude || infinite(stats) > 0;
}
inline bool only_zeros_and_huge(const Stats& stats) {
  return stats.nan == 0 && !(stats.min_abs < kMaskMagnitude) && may_be_mask(stats);
}

struct Storage {
  explicit Storage(WeakStorage weak) : weak(std::move(weak)) {}

  /// As the op runs. A collective returns before it has written.
  void begin_write(int64_t serial, bool whole, bool collective = false) {
    last_write = std::max(last_write, serial);
    filled = !collective && (filled || whole);
    first_scan = {-1, -1};
  }

  /// As the op is judged, which on a GPU is later.
  void end_write(const Op& op, int64_t index, const Extent& view, const std::optional<Stats>& seen,
                 Lineage written) {
    writer = &op;
    writer_index = index;
    if (!written.mask && seen) written.unmasked = peak(*seen);
    if (!view.whole) {
      written.unmasked = std::max(written.unmasked, lineage.unmasked);
      written.mask |= lineage.mask;
    }
    lineage = written;
    received &= !view.whole;
    // Bytes that are copied into it may be garbage as well.
    if (!c10::isIntegralType(view.dtype, /*includeBool=*/true))
      unwritten = view.whole ? 0 : unwritten - view.numel;
    scanned = view;
    stats = seen;
  }

  /// For a scan of a tensor that no watched op wrote.
  void scanned_outside(const Extent& view, const Stats& seen);

  /// Statistics of the view, or of a finite storage that it is part of, without a scan.
  [[nodiscard]] const Stats* known(const Extent& view) const {
    if (!stats || scanned.dtype != view.dtype) return nullptr;
    const bool same = scanned.numel == view.numel && scanned.offset == view.offset &&
                      (scanned.whole || last_write < 0);
    return same || (scanned.whole && non_finite(*stats) == 0) ? &*stats : nullptr;
  }

  [[nodiscard]] bool tainted() const { return shadow_taint || stats_taint; }

  WeakStorage weak;  // also keeps the address from being used again

  // Kept up to date as ops run.
  int64_t last_write = -1;  // a Step::serial
  int64_t last_use = -1;
  int64_t made_at = -1;  // by a watched op, unless it has been written in part since, as a cache is
  std::pair<int64_t, int64_t> first_scan{-1, -1};    // the offset and size of the view scanned
  c10::SmallVector<std::weak_ptr<Step>, 3> keepers;  // steps that may yet read what it holds now
  std::weak_ptr<Step> widened_by;          // a kept cast, whose output stands in once this is gone
  std::pair<int64_t, int64_t> sketches{};  // the stretch of the backlog in which more may be
  const std::string* weight =
      nullptr;  // its name, if it is lent memory in which a package keeps one
  c10::SmallVector<WeakTensor, 1> tensors;  // that view it, while it is or may be tainted
  int64_t seen_as_result = -1;              // when all of it last was
  bool in_graph = false;                    // autograd may have saved one of those tensors
  bool differentiated = false;              // or, as the output of its op, a handle of its own
  bool worked_on_in_place = false;  // it is an input, which the last op has used as its scratch
  bool compiled = false;            // a compiled kernel wrote it last
  bool probabilities = false;       // on a GPU, it holds a softmax's results
  bool filled = false;              // a watched op wrote all of it, or it came from `empty`

  // Kept up to date as ops are judged.
  Lineage lineage;
  bool excluded = false;  // its writer was not scanned
  bool received = false;  // its writer was a collective
  bool unscaled = false;  // a GradScaler has checked it
  bool listed = false;    // the TaintTable knows that it may be tainted
  const Op* writer = nullptr;
  int64_t writer_index = 0;
  int64_t unwritten = 0;  // if positive, about how many elements are as `empty` left them
  Extent scanned;         // the view written or scanned last
  std::optional<Stats> stats;
  std::shared_ptr<ShadowTaint> shadow_taint;
  std::shared_ptr<StatsTaint> stats_taint;
};

using Storages = ByStorage<Storage>;

}  // namespace halfwatch::detail
