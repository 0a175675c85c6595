#include "scan/view.h"

#include <halfwatch/error.h>

#include <algorithm>

namespace halfwatch::detail {

void set_layout(View& view, std::span<const int64_t> sizes, std::span<const int64_t> strides) {
  if (std::ranges::find(sizes, 0) != sizes.end()) return set_contiguous(view, 0);
  set_contiguous(view, 1);
  int rank = 0;
  for (size_t d = 0; d < sizes.size(); ++d) {
    if (sizes[d] == 1) continue;
    if (strides[d] == 0) {
      view.repeat *= sizes[d];
      continue;
    }
    if (rank == View::kMaxRank) throw Error("cannot scan a tensor with so many dimensions");
    int at = rank++;
    for (; at > 0 && view.strides[at - 1] > strides[d]; --at) {
      view.sizes[at] = view.sizes[at - 1];
      view.strides[at] = view.strides[at - 1];
    }
    view.sizes[at] = sizes[d];
    view.strides[at] = strides[d];
    view.count *= sizes[d];
  }
  for (int d = 1; d < rank; ++d) {
    const int last = view.rank - 1;
    if (view.strides[d] == view.sizes[last] * view.strides[last]) {
      view.sizes[last] *= view.sizes[d];
    } else {
      view.sizes[view.rank] = view.sizes[d];
      view.strides[view.rank++] = view.strides[d];
    }
  }
}

int64_t extent(const View& view) {
  if (view.count == 0) return 0;
  int64_t last = 0;
  for (int d = 0; d < view.rank; ++d) last += (view.sizes[d] - 1) * view.strides[d];
  return last + 1;
}

}  // namespace halfwatch::detail
