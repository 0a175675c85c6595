#pragma once

#include <cstdint>
#include <span>

#include "core/format.h"

namespace halfwatch::detail {

/// The elements to scan, in the order that suits memory: smallest stride first, adjacent
/// dimensions merged, and expanded dimensions folded into `repeat`.
struct View {
  /// Every dimension has at least two elements, so more would not fit any memory.
  static constexpr int kMaxRank = 40;

  const void* data;
  Format format;
  int rank;  // at least 1
  int64_t count;
  int64_t repeat;
  // NOLINTBEGIN(*-avoid-c-arrays): device code reads these
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];
  // NOLINTEND(*-avoid-c-arrays)

  [[nodiscard]] HALFWATCH_HD bool contiguous() const { return rank == 1 && strides[0] == 1; }
};

inline void set_contiguous(View& view, int64_t count) {
  view.rank = 1;
  view.count = view.sizes[0] = count;
  view.repeat = view.strides[0] = 1;
}

/// Strides are in elements and not negative. Throws Error past kMaxRank.
void set_layout(View& view, std::span<const int64_t> sizes, std::span<const int64_t> strides);

/// The elements from the first viewed one to the last.
int64_t extent(const View& view);

}  // namespace halfwatch::detail
