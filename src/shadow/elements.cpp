#include "shadow/elements.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/DynamicCast.h>

#include <algorithm>

#include "scan/cpu.h"
#include "scan/tensor.h"
#include "shadow/replay.h"

namespace halfwatch::detail {
namespace {

const char* memory_of(const at::Tensor& tensor) {
  return static_cast<const char*>(storage_of(tensor)->data());
}

double element(const at::Tensor& tensor, int64_t offset) {
  return c10::fetch_and_cast<double>(tensor.scalar_type(),
                                     memory_of(tensor) + offset * tensor.element_size());
}

uint64_t packed(const std::array<bool, 64>& flags) {
  uint64_t bits = 0;
  for (const uint64_t eight : std::bit_cast<std::array<uint64_t, 8>>(flags))
    bits = (bits >> 8U) | (eight * kPacksBytes & (uint64_t{0xff} << 56U));
  return bits;
}

/// Magnitudes order like their bit patterns, so the test needs no conversion and vectorises.
template <class Bits>
void find_bits(const at::Tensor& tensor, const Layout& layout, Magnitudes wanted, Parts& parts) {
  constexpr Bits kMagnitude = std::numeric_limits<Bits>::max() >> 1U;
  constexpr int64_t kBlock = 64;
  const auto pattern = [&](double value) {
    Bits bits = 0;
    c10::cast_and_store(tensor.scalar_type(), &bits, value);
    return bits;
  };
  const Bits least = std::max<Bits>(pattern(wanted.least), wanted.least > 0 ? 1 : 0);
  const Bits span = (std::isinf(wanted.most) ? kMagnitude : pattern(wanted.most)) - least;
  const auto matches = [=](Bits bits) {
    return static_cast<Bits>((bits & kMagnitude) - least) <= span;
  };
  layout.for_each_run([&](const Layout::Run& run) {
    const Bits* data = reinterpret_cast<const Bits*>(memory_of(tensor)) + run.offset;
    for (int64_t begin = 0; begin < run.count; begin += kBlock) {
      if (run.stride == 1 && begin + kBlock <= run.count) {
        Bits any = 0;
        for (int64_t i = 0; i < kBlock; ++i) any |= matches(data[begin + i]) ? 1 : 0;
        if (any == 0) continue;
        if (run.part_stride == 1) {
          std::array<bool, kBlock> found;  // NOLINT(*-member-init)
          for (int64_t i = 0; i < kBlock; ++i) found[i] = matches(data[begin + i]);
          parts.add(run.part + begin, packed(found));
          continue;
        }
      }
      for (int64_t i = begin; i < std::min(begin + kBlock, run.count); ++i) {
        if (!matches(data[i * run.stride])) continue;
        parts.add(run.part + i * run.part_stride);
        if (run.part_stride == 0) return;
      }
    }
  });
}

Stats row_stats(const at::Tensor& tensor, int64_t offset) {
  View view;  // NOLINT(*-member-init): the unused dimensions are left alone
  view.data = memory_of(tensor) + offset * tensor.element_size();
  view.format = format_of(tensor.scalar_type()).value();
  const size_t last = std::max<int64_t>(tensor.dim() - 1, 0);
  set_layout(view, tensor.sizes().slice(last), tensor.strides().slice(last));
  return to_stats(scan_cpu(view), view.format, view.count, view.repeat);
}

Cut by_row(const at::Tensor& tensor) {
  const int64_t last = tensor.dim() - 1;
  Cut cut{{}, {{tensor.size(last), last}}};
  for (int64_t d = 0; d < last; ++d) cut.parts.push_back({tensor.size(d), d});
  return cut;
}

Parts rows_below(const at::Tensor& tensor, double least) {
  Parts rows(tensor.numel() / tensor.size(-1));
  find(tensor, by_row(tensor), Magnitudes::from(least), rows);
  rows.invert();
  return rows;
}

}  // namespace

at::Tensor on_host(const at::Tensor& tensor) {
  try {
    return !tensor.defined() || tensor.is_cpu() ? tensor : tensor.cpu();
  } catch (const c10::Error&) {
    return {};
  }
}

void find(const at::Tensor& tensor, const Cut& cut, Magnitudes wanted, Parts& parts) {
  const Layout layout(cut, tensor.strides(), tensor.storage_offset());
  const size_t bytes = tensor.is_floating_point() ? tensor.itemsize() : 0;
  if (bytes == 2) return find_bits<uint16_t>(tensor, layout, wanted, parts);
  if (bytes == 4) return find_bits<uint32_t>(tensor, layout, wanted, parts);
  layout.for_each_run([&](const Layout::Run& run) {
    for (int64_t i = 0; i < run.count; ++i) {
      const double size = std::abs(element(tensor, run.offset + i * run.stride));
      if (!(size < wanted.least) && (std::isinf(wanted.most) || size <= wanted.most))
        parts.add(run.part + i * run.part_stride);
    }
  });
}

void gather(const at::Tensor& tensor, std::span<const int64_t> offsets, double* values) {
  if (!tensor.is_cpu()) {
    const std::array count{std::ssize(offsets)};
    const at::Tensor places = at::from_blob(const_cast<int64_t*>(offsets.data()), count, at::kLong);
    at::from_blob(values, count, at::kDouble)
        .copy_(whole_storage(tensor).index_select(0, places.to(tensor.device())));
    return;
  }
  const auto typed = [&]<class T>(const T* data) {
    for (const int64_t offset : offsets) *values++ = static_cast<double>(data[offset]);
  };
  const void* const memory = memory_of(tensor);
  switch (tensor.scalar_type()) {
    case at::kHalf:
      return typed(static_cast<const at::Half*>(memory));
    case at::kBFloat16:
      return typed(static_cast<const at::BFloat16*>(memory));
    case at::kFloat:
      return typed(static_cast<const float*>(memory));
    default:
      for (const int64_t offset : offsets) *values++ = element(tensor, offset);
  }
}

double row_peak(const at::Tensor& tensor, int64_t offset) {
  if (tensor.is_cpu()) return peak(row_stats(tensor, offset));
  const size_t last = std::max<int64_t>(tensor.dim() - 1, 0);
  return row_peak(
      tensor.as_strided(tensor.sizes().slice(last), tensor.strides().slice(last), offset).cpu(), 0);
}

RowSizes row_sizes(const at::Tensor& tensor) {
  if (tensor.dim() == 0) return row_sizes(tensor.unsqueeze(0));
  const int64_t rows = tensor.numel() / tensor.size(-1);
  if (!tensor.is_cpu()) {
    const at::Tensor wide = tensor.itemsize() == 1 ? tensor.to(at::kBFloat16) : tensor;
    const auto norm = [&](double order) {
      return at::linalg_vector_norm(wide, order, std::array<int64_t, 1>{-1}).to(at::kDouble);
    };
    // Beside Inf or NaN the largest finite value is not known, and zero drowns no error.
    return {norm(HUGE_VAL).nan_to_num_(0, 0).flatten(), norm(-HUGE_VAL).flatten()};
  }
  RowSizes sizes{at::empty({rows}, at::kDouble), at::empty({rows}, at::kDouble)};
  const std::span<double> most = elements_of(sizes.most);
  const std::span<double> least = elements_of(sizes.least);
  const Layout layout(by_row(tensor), tensor.strides(), tensor.storage_offset());
  for (int64_t row = 0; row < rows; ++row) {
    const Stats stats = row_stats(tensor, layout.first_of(row));
    most[row] = peak(stats);
    least[row] = stats.zeros > 0 ? 0 : stats.min_abs;
  }
  return sizes;
}

bool every_row_reaches(const at::Tensor& tensor, double least) {
  return count_rows_below(tensor.dim() > 0 ? tensor : tensor.unsqueeze(0), least) == 0;
}

at::Tensor row_peaks(const at::Tensor& tensor) {
  // Nothing reduces fp8.
  const at::Tensor wide = tensor.itemsize() == 1 ? tensor.to(at::kBFloat16) : tensor;
  return at::linalg_vector_norm(wide, HUGE_VAL, std::array<int64_t, 1>{-1});
}

std::optional<int64_t> count_rows_below(const at::Tensor& tensor, double least) {
  try {
    if (!tensor.is_cpu() || tensor.is_complex())
      return row_peaks(tensor).to(at::kDouble).lt(least).sum().item<int64_t>();
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  return rows_below(tensor, least).size();
}

double largest_in_rows_below(const at::Tensor& tensor, double least) {
  if (tensor.dim() == 0) return largest_in_rows_below(tensor.unsqueeze(0), least);
  try {
    if (!tensor.is_cpu() || tensor.is_complex()) {
      const at::Tensor peaks = row_peaks(tensor).to(at::kDouble);
      return peaks.where(peaks.lt(least), 0).max().item<double>();
    }
  } catch (const c10::Error&) {
    return least;
  }
  const Layout layout(by_row(tensor), tensor.strides(), tensor.storage_offset());
  double largest = 0;
  rows_below(tensor, least).for_each([&](int64_t row) {
    if (largest < least / 2) largest = std::max(largest, row_peak(tensor, layout.first_of(row)));
  });
  return largest < least / 2 ? largest : least;
}

}  // namespace halfwatch::detail
