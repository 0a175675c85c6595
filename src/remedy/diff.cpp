#include <fmt/format.h>
#include <halfwatch/remedy.h>

#include <algorithm>
#include <span>

#include "core/format.h"
#include "core/summary.h"
#include "core/thresholds.h"
#include "ops/facts.h"
#include "render/words.h"

namespace halfwatch {
namespace detail {
namespace {

std::string_view out_of_place(std::string_view op) {
  return op.ends_with('_') ? op.substr(0, op.size() - 1) : op;
}

bool is_cast(const OpRecord& op) {
  if (op.op == "onnx::Cast") return true;
  return op.op.starts_with("aten::") && (facts_of(out_of_place(op.op).substr(6)) & kCasts) != 0;
}

/// Masks are as low as their format goes, so they differ between formats and mean the same.
/// A report does not say where a value came from, so only its size can tell.
bool has_mask(const TensorSummary& tensor, const Stats& stats) {
  const Limits* format = limits(tensor.dtype);
  return stats.neg_inf > 0 || (format != nullptr && stats.min <= -kAtLimit * format->max);
}

/// Empty if the two agree.
std::string contrast(const TensorSummary& left, const TensorSummary& right, double tolerance) {
  if (left.shape != right.shape) return "the shapes differ";
  const Stats a = left.stats.value_or(Stats());
  const Stats b = right.stats.value_or(Stats());
  if ((a.nan > 0) != (b.nan > 0)) return "only one has NaN";
  const bool masked = has_mask(left, a) && has_mask(right, b);
  if ((a.pos_inf > 0) != (b.pos_inf > 0) || (!masked && (a.neg_inf > 0) != (b.neg_inf > 0)))
    return "only one has Inf";
  if (all_zero(a) != all_zero(b)) return "only one is all zero";
  if (tolerance == 0) return a == b ? "" : "the statistics are not the same";
  const double scale =
      masked ? std::max(std::abs(a.max), std::abs(b.max)) : std::max(peak(a), peak(b));
  const double gap = std::fmax(std::abs(a.max - b.max), masked ? 0 : std::abs(a.min - b.min));
  if (gap > tolerance * scale)
    return fmt::format("the ranges differ by {:.0f}% of the largest value", 100 * gap / scale);
  if (std::abs(share(non_finite(a) - a.neg_inf, a) - share(non_finite(b) - b.neg_inf, b)) >
      tolerance) {
    return "one has more Inf or NaN";
  }
  // A narrower format flushes more of its smallest values.
  if (left.dtype == right.dtype && std::abs(share(a.zeros, a) - share(b.zeros, b)) > tolerance)
    return "one has more zeros";
  return {};
}

std::string contrast(const OpRecord& a, const OpRecord& b, double tolerance) {
  if (out_of_place(a.op) != out_of_place(b.op)) return "they run different ops from here";
  if (a.outputs.size() != b.outputs.size()) return "the numbers of outputs differ";
  for (size_t i = 0; i < a.outputs.size(); ++i) {
    std::string reason = contrast(a.outputs[i], b.outputs[i], tolerance);
    if (!reason.empty()) return reason;
  }
  return {};
}

bool damaged(const OpRecord& op) {
  return std::ranges::any_of(op.outputs, [](const TensorSummary& output) {
    return output.stats && (non_finite(*output.stats) > 0 || all_zero(*output.stats));
  });
}

using Ops = std::span<const OpRecord>;

Ops take_casts(Ops& ops) {
  const size_t count = std::ranges::find_if_not(ops, is_cast) - ops.begin();
  return std::exchange(ops, ops.subspan(count)).first(count);
}

/// A cast that ruins its tensor in one run only.
std::optional<Difference> ruinous_cast(Ops a, Ops b) {
  const auto in_a = std::ranges::find_if(a, damaged);
  const auto in_b = std::ranges::find_if(b, damaged);
  if ((in_a == a.end()) == (in_b == b.end())) return std::nullopt;
  Difference difference{{}, {}, "a cast gives Inf, NaN or all zeros in only one"};
  (in_a != a.end() ? difference.a : difference.b) = in_a != a.end() ? *in_a : *in_b;
  return difference;
}

void check_comparable(const Report& report) {
  if (report.counts().dropped_ops > 0) {
    throw Error(
        fmt::format("a report has dropped {} of its ops: compare single runs, with max_ops raised",
                    report.counts().dropped_ops));
  }
  if (report.ops().empty()) throw Error("a report has no ops to compare");
}

}  // namespace

std::optional<Difference> repeat(const Computation& fn, int times, Options options) {
  if (times < 2) throw Error(fmt::format("repeat needs at least 2 runs, not {}", times));
  options.max_ops = std::numeric_limits<int64_t>::max();
  const Report baseline = run(fn, options).report;
  const auto place = [](const Difference& one) {
    return one.a ? one.a->index : one.b.value().index;
  };
  std::optional<Difference> earliest;
  for (int i = 2; i <= times; ++i) {
    auto difference = diff(baseline, run(fn, options).report, 0);
    if (!difference || (earliest && place(*earliest) <= place(*difference))) continue;
    difference->reason += fmt::format(" (runs 1 and {} of {})", i, times);
    earliest = std::move(difference);
  }
  return earliest;
}

}  // namespace detail

std::optional<Difference> diff(const Report& a, const Report& b, double tolerance) {
  if (!(tolerance >= 0))
    throw Error(fmt::format("tolerance must be at least 0, not {}", tolerance));
  detail::check_comparable(a);
  detail::check_comparable(b);
  detail::Ops left = a.ops();
  detail::Ops right = b.ops();
  for (;; left = left.subspan(1), right = right.subspan(1)) {
    const detail::Ops left_casts = detail::take_casts(left);
    const detail::Ops right_casts = detail::take_casts(right);
    const auto same_type = [](const OpRecord& x, const OpRecord& y) {
      return std::ranges::equal(x.outputs, y.outputs, {}, detail::type_of, detail::type_of);
    };
    const bool same_casts = std::ranges::equal(left_casts, right_casts, same_type);
    for (size_t i = 0; same_casts && i < left_casts.size(); ++i) {
      std::string reason = detail::contrast(left_casts[i], right_casts[i], tolerance);
      if (!reason.empty()) return Difference{left_casts[i], right_casts[i], std::move(reason)};
    }
    auto cast = detail::ruinous_cast(left_casts, right_casts);
    if (left.empty() && right.empty()) return cast;
    if (left.empty()) return Difference{{}, right[0], "the first run ends here"};
    if (right.empty()) return Difference{left[0], {}, "the second run ends here"};
    std::string reason = detail::contrast(left[0], right[0], tolerance);
    if (!reason.empty()) return cast ? *cast : Difference{left[0], right[0], std::move(reason)};
  }
}

}  // namespace halfwatch
