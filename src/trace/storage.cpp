#include "trace/storage.h"

#include "scan/tensor.h"

namespace halfwatch::detail {

void Storage::scanned_outside(const Extent& view, const Stats& seen) {
  if (writer != nullptr && stats) return;
  scanned = view;
  stats = seen;
  // It looks like a mask if it holds nothing else but zeros, or if it holds finfo.min.
  const double limit = limits(view.dtype).max;
  const bool plain = only_zeros_and_huge(seen) && !(seen.max > 0);
  const bool filled_in =
      seen.min == -limit && limit >= kMaskMagnitude && seen.nan + seen.neg_inf == 0;
  lineage.mask = (plain || filled_in) && seen.pos_inf == 0 && !received && unwritten <= 0;
  lineage.unmasked = !view.whole && !lineage.mask ? HUGE_VAL
                     : !lineage.mask              ? peak(seen)
                     : plain                      ? 0
                                                  : std::fmax(seen.max, kAtLimit * limit);
}

}  // namespace halfwatch::detail
