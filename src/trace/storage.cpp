#include "trace/storage.h"

#include <algorithm>

namespace halfwatch::detail {
namespace {

bool only_zeros_and_huge(const Stats& stats) {
  return stats.nan == 0 && !(stats.min_abs < kMaskMagnitude) && Lineage::may_be_mask(stats);
}

}  // namespace

void Storage::scanned_outside(const Extent& view, const Stats& seen) {
  if (writer != nullptr && stats) return;
  scanned = view;
  stats = seen;
  mask = only_zeros_and_huge(seen) && seen.pos_inf == 0 && !(seen.max > 0) && !received &&
         unwritten <= 0;
}

bool Lineage::makes_mask(const Stats& stats, c10::ArrayRef<double> scalars) const {
  const Op& op = *own_.by;
  // Multiplied by data, a huge number is just a huge number.
  const bool stays = infinite(stats) > 0 || only_zeros_and_huge(stats) ||
                     op.is(kAdds | kCopies | kGuards | kSoftmax | kAddsBias) ||
                     (op.is(kProduct) && !scalars.empty());
  if (found_.mask && stays) return true;
  return std::ranges::any_of(scalars, [&](double literal) {
    if (std::isinf(literal)) return op.is(kCopies | kPointwise) && !op.is(kGuards);
    if (op.is(kCopies)) return literal <= -kMaskMagnitude;
    // As in `(1 - keep) * -1e4`, or `* 1e4` for a mask that is subtracted: the literal or zero.
    const double size = std::abs(literal);
    return size >= kMaskMagnitude && op.is(kProduct) && !op.is(kDivides) &&
           only_zeros_and_huge(stats) && !(stats.min_abs < size * (1 - kNegligible)) &&
           peak(stats) <= size * (1 + kNegligible) &&
           (literal < 0 || (infinite(stats) == 0 && stats.numel > 1));
  });
}

}  // namespace halfwatch::detail
