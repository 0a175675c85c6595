// Outputs are compared part by part, since a large part would hide the error of a small one.

#include <ATen/TensorOperators.h>
#include <fmt/format.h>
#include <halfwatch/detail/verify.h>

#include <algorithm>

#include "core/summary.h"
#include "remedy/distance.h"
#include "remedy/search.h"
#include "render/words.h"
#include "repair/observer.h"
#include "scan/tensor.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

constexpr double kInfinite = std::numeric_limits<double>::infinity();

/// The worst of many rows is further off than they are together, so it gets this much more.
constexpr double kRowAllowance = 2;

/// Fewer values than this may all be near zero by chance, so typical ones make up their number.
constexpr int64_t kShortestRow = 4;

/// Entries of at least this size that are all far above the rest are measured apart, as masks are.
constexpr double kLeastApart = 64;
constexpr double kGap = 4;

/// Shares of the tolerance. In bf16, one sentence in twenty takes t5-small three times as far off
/// as the given ones, and thirteen times as far as what a search has added to the least error.
constexpr double kAimInFp16 = 2.0 / 3;
constexpr double kAimInBf16 = 0.3;
constexpr double kSearchInBf16 = 1.0 / 24;

std::string off_by(double error) {
  return std::isfinite(error) ? number(100 * error) + "%" : "infinitely far";
}

double worst_row(const at::Tensor& got, const at::Tensor& want, double least_normal) {
  if (want.dim() < 2) return 0;
  const at::Tensor squares = want.square().sum(-1);
  const at::Tensor counts = (want != 0).sum(-1);
  const at::Tensor typical = (squares / counts).nanmedian().nan_to_num(0.0);
  const at::Tensor scale =
      (squares + typical * (kShortestRow - counts).clamp_min(0))
          .clamp_min(least_normal * least_normal * static_cast<double>(want.size(-1)));
  return ((got - want).square().sum(-1) / scale)
      .nan_to_num(kInfinite, kInfinite)
      .max()
      .sqrt()
      .item<double>();
}

/// Calls `measure(got, want)` on each part, with zeros in place of the others.
template <class Measure>
void for_each_part(at::Tensor got, at::Tensor want, const Measure& measure) {
  const auto take_out = [&](const at::Tensor& part) {
    got = got.masked_fill(part, 0);
    want = want.masked_fill(part, 0);
  };
  Stats seen = stats(want);
  if (infinite(seen) > 0) take_out(want.isinf() & (got == want));
  while (peak(seen) >= kLeastApart) {
    const at::Tensor high = want.abs() >= peak(seen) / kGap;
    const Stats rest = stats(want.masked_fill(high, 0));
    if (peak(rest) * kGap * 2 > peak(seen) || peak(rest) == 0) break;
    measure(got.where(high, 0), want.where(high, 0));
    take_out(high);
    seen = rest;
  }
  measure(got, want);
}

}  // namespace

void check_repair(at::ScalarType dtype, const RepairOptions& options, size_t inputs) {
  if (dtype != at::kHalf && dtype != at::kBFloat16)
    throw Error(fmt::format("repair: the dtype must be fp16 or bf16, not {}", dtype_name(dtype)));
  check_tolerance(options.tolerance);
  constexpr double kMostMargin = 12;  // fp16 then keeps the values from 1/4 to 16
  if (!(options.margin_bits >= 0 && options.margin_bits <= kMostMargin)) {
    throw Error(fmt::format("option margin_bits must be from 0 to {}, not {}", kMostMargin,
                            options.margin_bits));
  }
  if (inputs == 0) throw Error("repair: give at least one input to verify the model on");
}

void Deviation::add(const Tensors& got, const Tensors& want, at::ScalarType narrow, bool masks,
                    const std::string& made_up) {
  const NoHookGuard no_hook;
  const auto note = [&](double needed, const std::string& text) {
    if (needed <= worst_) return;
    worst_ = needed;
    where_ = made_up.empty() ? text : fmt::format("{} with {}", text, made_up);
  };
  if (!std::ranges::equal(got, want, {}, &at::Tensor::sizes, &at::Tensor::sizes))
    return note(error = kInfinite, "the results have other shapes than in fp32");
  const Room room(narrow, 0);
  for (size_t i = 0; i < want.size(); ++i) {
    if (want[i].numel() == 0) continue;
    if (is_exact(want[i])) {
      // Among thousands of made-up positions, some near tie always goes the other way.
      const auto share =
          (got[i].to(want[i].device()) != want[i]).to(at::kDouble).mean().item<double>();
      note(made_up.empty() && share > 0 ? kInfinite : share,
           fmt::format("{} of the integers in output {} differ from fp32's", off_by(share), i + 1));
      continue;
    }
    at::Tensor values = as_doubles(got[i].to(want[i].device()));
    at::Tensor truth = as_doubles(want[i]);
    if (masks) {
      const at::Tensor masked = (truth < room.lowest) & (values < room.lowest / 2);
      values = values.masked_fill(masked, 0);
      truth = truth.masked_fill(masked, 0);
    }
    for_each_part(values, truth, [&](const at::Tensor& part, const at::Tensor& true_part) {
      Distance whole;
      whole.add(part, true_part);
      const double off = std::isnan(whole.relative()) ? kInfinite : whole.relative();
      if (made_up.empty()) error = std::max(error, off);
      note(off, fmt::format("the result is {} from fp32", off_by(off)));
      const double row = worst_row(part, true_part, room.format->min_normal);
      note(row / kRowAllowance,
           fmt::format("a row of output {} is {} from fp32", i + 1, off_by(row)));
    });
  }
}

bool Deviation::within(double tolerance, double aim) const {
  return worst_ <= tolerance && error <= aim;
}

std::string Deviation::text() const { return where_; }

double aim_for(at::ScalarType narrow, double tolerance, std::optional<double> widest) {
  const double share = narrow == at::kHalf ? kAimInFp16 : widest ? kSearchInBf16 : kAimInBf16;
  return std::min(std::hypot(widest.value_or(0), tolerance * share), tolerance);
}

}  // namespace halfwatch::detail
