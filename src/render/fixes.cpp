// The line that says what to change.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/summary.h"
#include "core/thresholds.h"
#include "render/wording.h"
#include "render/words.h"

namespace halfwatch::detail {
namespace {

/// The op at which the value is back in range, if there is one. Where its true values were not
/// needed, that is the op that absorbs it or makes NaN of it.
const OpRecord* end_of_stretch(const Finding& finding, const Diagnosis& d) {
  if (d.back_in_range) return &finding.trail.at(*d.back_in_range);
  const auto end = std::ranges::find_if(finding.trail, [&](const OpRecord& op) {
    const Stats stats = op.outputs.empty() ? Stats() : op.outputs[0].stats.value_or(Stats());
    return finding.kind == Kind::overflow ? stats.nan > 0 || infinite(stats) == 0
                                          : non_finite(stats) > 0;
  });
  return end != finding.trail.end() ? &*end : nullptr;
}

/// "by 2^3 or more", with a bit to spare. Empty if the true value is not known.
std::string how_much(const Finding& finding, const Diagnosis& d) {
  const double factor =
      finding.kind == Kind::underflow ? d.format->min_normal / d.value : d.value / d.format->max;
  if (!std::isfinite(factor)) return {};
  return fmt::format(" by {} or more",
                     number(std::exp2(std::max(std::ceil(std::log2(factor)), 0.0) + 1)));
}

/// Empty unless the true result of a matmul fits, and cuBLAS was allowed to sum it in fp16.
std::string fix_for_fp16_sums(const Diagnosis& d) {
  if (d.cause != Cause::overflow || !(d.value <= d.format->max)) return {};
  std::vector<std::string_view> in_python;
  std::vector<std::string_view> in_cpp;
  if (d.fp16_sums.accumulation) {
    in_python.emplace_back("allow_fp16_accumulation");
    in_cpp.emplace_back("setAllowFP16AccumulationCuBLAS(false)");
  }
  if (d.fp16_sums.reduction) {
    in_python.emplace_back("allow_fp16_reduced_precision_reduction");
    in_cpp.emplace_back("setAllowFP16ReductionCuBLAS(false)");
  }
  if (in_python.empty()) return {};
  return fmt::format(
      "keep cuBLAS from summing in fp16: set torch.backends.cuda.matmul.{} to False, or in C++ "
      "call "
      "at::globalContext().{}",
      fmt::join(in_python, " and "), fmt::join(in_cpp, " and "));
}

std::string fix_for_range(const Finding& finding, const Diagnosis& d) {
  if (std::string fix = fix_for_fp16_sums(d); !fix.empty()) return fix;
  const std::string_view op = without_namespace(finding.op);
  const std::string_view format = d.format->name;
  const bool small = finding.kind == Kind::underflow;
  const std::string scale = fmt::format("{}{}", small ? "up" : "down", how_much(finding, d));
  const OpRecord* end = end_of_stretch(finding, d);
  const bool past_fp32 =
      d.in_fp32 && !small && finding.kind != Kind::near_miss && d.value <= d.format->max;
  if (has_wide_range(*d.format) || past_fp32) {
    if (op.starts_with("exp") && !small) {
      return fmt::format(
          "no wider format has more range: mask or clamp the operand of {} before it, not after; "
          "up to {} works",
          op, std::floor(std::log(past_fp32 ? limits(Format::fp32).max : d.format->max)));
    }
    return fmt::format(
        "no wider format has more range: rescale the operands of {}, or work with their logarithms",
        op);
  }
  if (d.backward && format == "fp16") {
    return small ? fmt::format("scale the loss {}, as a GradScaler does, or use bf16", scale)
                 : fmt::format("scale the loss {}, or let a GradScaler do so", scale);
  }
  const bool from_bf16 = std::ranges::count(finding.operands, "bf16", &TensorSummary::dtype) > 0;
  const bool fp8 = format != "fp16";
  if (d.cast || fp8) {
    // A tensor that is only copied until it is widened again is narrow because it is stored so.
    if (end != nullptr && !fp8 && !d.only_stored)
      return fmt::format("cast to {} only after {}, where the value is back in range", format,
                         without_namespace(end->op));
    return fmt::format(
        "scale the tensor {} before it is stored as {}, and undo that where it is read{}", scale,
        format, from_bf16 || fp8 ? "" : ", or store it as bf16");
  }
  const bool fits = d.value <= d.format->max && d.value >= d.format->min_normal;
  if (end == nullptr && !fits && finding.kind != Kind::near_miss) {
    return fmt::format(
        "the true result does not fit {}: scale the result of {} {} through its operands, or use "
        "bf16",
        format, op, scale);
  }
  const std::string stretch = end != nullptr && !fits
                                  ? fmt::format("{} .. {}", op, without_namespace(end->op))
                                  : std::string(op);
  return fmt::format("compute {} in fp32{}", stretch, from_bf16 ? "" : ", or use bf16");
}

}  // namespace

std::string fix_for(const Finding& finding, const Diagnosis& d) {
  const std::string_view op = without_namespace(finding.op);
  const Limits& format = *d.format;
  const std::string operand =
      d.operand < finding.operands.size() ? finding.operands[d.operand].name : "";
  const std::string mask = number(-std::min(1e4, format.max / 4));
  switch (d.cause) {
    case Cause::overflow:
    case Cause::flush:
    case Cause::collapse:
    case Cause::near_limit:
      return fix_for_range(finding, d);
    case Cause::mask_overflow:
      return fmt::format("use a mask value that still fits after {}: {} works", op, mask);
    case Cause::flushed_scalar: {
      const OpRecord* end = end_of_stretch(finding, d);
      const bool wider_helps = end != nullptr && !has_wide_range(format);
      return fmt::format(
          "raise the constant {} to {}{}", number(d.value),
          number(std::copysign(1.01 * format.min_normal, d.value)),
          wider_helps ? fmt::format(", or compute {} .. {} in fp32", op, without_namespace(end->op))
                      : "");
    }
    case Cause::masked_row:
      return fmt::format(
          "leave one place of each row unmasked, or mask with a finite value: {} works", mask);
    case Cause::infinite_operand:
    case Cause::literal_inf_summed:
      return fmt::format(
          "select with where or masked_fill in place of {}, or use a finite value for the Inf: {} "
          "works",
          op, mask);
    case Cause::nan_literal:
    case Cause::domain:
    case Cause::pole:
      return fmt::format(
          "keep the operands of {} in its domain; compare() shows if rounding put them outside",
          op);
    case Cause::bad_operand:
      return finding.received
                 ? "merge the reports of all ranks to see where it began"
                 : "repair that tensor; if a cast made it infinite, leave it out of the cast";
    case Cause::unwritten_operand:
      return "read only the part that was written, or allocate it with zeros()";
    case Cause::scalar_too_large:
      return fmt::format(
          "replace {:.8g} with {:.8g}: finfo(tensor.dtype).{} of the tensor that it goes into",
          d.value, std::copysign(format.max, d.value), d.value < 0 ? "min" : "max");
    case Cause::mixed_dtypes:
      return fmt::format("convert '{}' to {}, or run the op with all its operands in fp32", operand,
                         format.name);
    case Cause::no_kernel:
      return fmt::format("convert the operands of {} to fp32, and its result back", op);
    case Cause::rounding:
      return fmt::format("keep the result of {} in fp32, up to {}", op,
                         finding.trail.empty() ? "the op that amplifies its error"
                                               : without_namespace(finding.trail.back().op));
    case Cause::operand_too_large:
    case Cause::operand_too_small:
      return "keep that tensor and this op in fp32, or rescale it";
    case Cause::kept_wide:
      return fmt::format("keep {} in fp32", op);
  }
  return {};
}

}  // namespace halfwatch::detail
