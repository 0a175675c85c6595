#pragma once

#include <map>

#include "shadow/dense_replayer.h"
#include "verdict/shadow_taint.h"

namespace halfwatch::detail {

/// The true values of tainted tensors for one dense replay, a block at a time. A few come from
/// patches, and many from dense replays of the ops before. Those that are lost get their bound as
/// slack. It throws NoReplay only for an interrupt, and needs a NoHookGuard.
class TrueValues {
 public:
  explicit TrueValues(int64_t budget) : budget_(budget), room_(budget / 2) {}

  /// Of the op that made the taint. Null if that has none.
  DenseReplayer* replayer_of(ShadowTaint& taint);
  Estimate of(ShadowTaint& taint, const Block& block, const at::Tensor& actual);

 private:
  struct Known {
    std::optional<std::unique_ptr<DenseReplayer>> replayer;
    bool no_patches = false;
    bool no_dense = false;
    std::optional<Block> block;  // the latest, since two ops on a trail may read the same
    Estimate values;
    Marks::Decoded decoded;
  };

  Estimate work_out(ShadowTaint& taint, const Block& block, const at::Tensor& actual);
  bool prefers_dense(ShadowTaint& taint, const at::Tensor& doubtful, int64_t count);
  std::optional<Estimate> by_dense_replay(ShadowTaint& taint, const Block& block);

  int64_t budget_;
  int64_t room_;
  std::map<const ShadowTaint*, Known> known_;
};

}  // namespace halfwatch::detail
