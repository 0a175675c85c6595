#include "scan/cpu.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "scan/parallel.h"
#include "scan/simd.h"

namespace halfwatch::detail {
namespace {

constexpr int64_t kBytesPerThread = int64_t{512} << 10;
constexpr int64_t kLongRowBytes = 512;

/// Tallies elements [begin, end) of a strided view. Short or sparse rows are gathered first, so
/// that the SIMD loop always gets long runs.
template <class T>
void scan_strided(const View& view, int64_t begin, int64_t end, Tally& tally) {
  alignas(64) std::array<T, 4096 / sizeof(T)> gathered;  // NOLINT(*-member-init)
  const auto capacity = static_cast<int64_t>(gathered.size());
  int64_t filled = 0;
  std::array<int64_t, View::kMaxRank> at{};
  const auto* next = static_cast<const T*>(view.data);
  for (int64_t d = 0, rest = begin; d < view.rank; rest /= view.sizes[d++]) {
    at[d] = rest % view.sizes[d];
    next += at[d] * view.strides[d];
  }
  const int64_t stride = view.strides[0];
  const bool long_rows = stride == 1 && view.sizes[0] * int64_t{sizeof(T)} >= kLongRowBytes;
  for (int64_t left = end - begin; left > 0;) {
    int64_t run = std::min(left, view.sizes[0] - at[0]);
    if (long_rows) {
      scan_run(next, run, view.format, tally);
    } else {
      run = std::min(run, capacity - filled);
      for (int64_t i = 0; i < run; ++i)
        std::memcpy(&gathered[filled++], next + i * stride, sizeof(T));
      if (filled == capacity)
        scan_run(gathered.data(), std::exchange(filled, 0), view.format, tally);
    }
    left -= run;
    if (left == 0) break;
    at[0] += run;
    int64_t step = run * stride;
    for (int d = 0; at[d] == view.sizes[d]; ++d) {
      step += view.strides[d + 1] - view.sizes[d] * view.strides[d];
      at[d] = 0;
      ++at[d + 1];
    }
    next += step;
  }
  if (filled > 0) scan_run(gathered.data(), filled, view.format, tally);
}

void scan_range(const View& view, int64_t begin, int64_t end, Tally& tally) {
  const int bytes = encoding(view.format).bytes;
  if (view.contiguous()) {
    scan_run(static_cast<const char*>(view.data) + begin * bytes, end - begin, view.format, tally);
  } else if (bytes == 1) {
    scan_strided<uint8_t>(view, begin, end, tally);
  } else if (bytes == 2) {
    scan_strided<uint16_t>(view, begin, end, tally);
  } else if (bytes == 4) {
    scan_strided<uint32_t>(view, begin, end, tally);
  } else {
    scan_strided<uint64_t>(view, begin, end, tally);
  }
}

Tally scan_parallel(const View& view, int64_t parts) {
  std::vector<Tally> tallies(parts, Tally{});
  const int64_t share = (view.count / parts + 64) / 64 * 64;
  in_parallel(parts, [&](int64_t begin, int64_t end) {
    Tally tally{};
    scan_range(view, begin * share, std::min(end * share, view.count), tally);
    tallies[begin] = tally;
  });
  Tally total{};
  for (const Tally& tally : tallies) merge(total, tally);
  return total;
}

}  // namespace

[[gnu::noinline]] Tally scan_cpu(const View& view) {
  const int64_t most_parts = view.count * encoding(view.format).bytes / kBytesPerThread;
  if (most_parts > 1 && at::get_num_threads() > 1 && !at::in_parallel_region()) {
    return scan_parallel(view, std::min<int64_t>(most_parts, at::get_num_threads()));
  }
  Tally tally{};
  if (view.count > 0) scan_range(view, 0, view.count, tally);
  return tally;
}

[[gnu::hot]] Stats scan_memory(const void* data, int64_t count, Format format) {
  Tally tally{};
  if (count * int64_t{sizeof(double)} <= kBytesPerThread) [[likely]] {
    scan_run(data, count, format, tally);
  } else {
    View view;  // NOLINT(*-member-init): the unused dimensions are left alone
    view.data = data;
    view.format = format;
    set_contiguous(view, count);
    tally = scan_cpu(view);
  }
  return to_stats(tally, format, count, 1);
}

}  // namespace halfwatch::detail
