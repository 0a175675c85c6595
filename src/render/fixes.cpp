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

/// "compute pow .. mean in fp32", or empty if that has not worked.
std::string wide_stretch(const Finding& finding, const Diagnosis& d) {
  if (!d.tried.fp32) return {};
  const std::string first = called(finding.op, finding.scope);
  const std::string& end = d.tried.stretch_end;
  const bool is_node = finding.op.starts_with(kOnnx);
  const bool alone = end.empty() || (is_node && end == first);
  return fmt::format("{} {}{} in fp32{}", is_node ? "keep" : "compute", first,
                     alone ? "" : " .. " + end, is_node ? ", as halfwatch repair does" : "");
}

/// "down by 8 or more", or only the direction if the true value is not known.
std::string how_far(bool up, double factor) {
  return fmt::format("{}{}", up ? "up" : "down",
                     std::isfinite(factor) ? fmt::format(" by {} or more", number(factor)) : "");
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
  const std::string op = called(finding.op, finding.scope);
  const std::string_view format = d.format->name;
  const bool small = finding.kind == Kind::underflow;
  const double factor = std::exp2(bits_to_fit(d.value, *d.format, small));
  // What lifts the small values may take the large ones out of range.
  const auto too_large = [&](const TensorSummary& output) {
    return small && output.stats && peak(*output.stats) * factor > d.format->max;
  };
  const bool by_part = std::ranges::any_of(finding.outputs, too_large);
  const std::string scale =
      by_part ? "with a factor for each row or block" : how_far(small, factor);
  const bool past_fp32 =
      d.in_fp32 && !small && finding.kind != Kind::near_miss && d.value <= d.format->max;
  if (has_wide_range(*d.format) || past_fp32) {
    if ((op.starts_with("exp") || finding.op == "onnx::Exp") && !small) {
      return fmt::format(
          "no wider format has more range: mask or clamp the operand of {} before it, not after; "
          "up to {} works",
          op, std::floor(std::log(past_fp32 ? limits(Format::fp32).max : d.format->max)));
    }
    return fmt::format(
        "no wider format has more range: rescale the operands of {}, or work with their logarithms",
        op);
  }
  const Tried& tried = d.tried;
  const bool from_bf16 = std::ranges::count(finding.operands, "bf16", &TensorSummary::dtype) > 0;
  const bool bf16 = tried.bf16 && !from_bf16;
  const std::string_view or_bf16 = bf16 ? ", or use bf16" : "";
  if (tried.loss_scale != 0) {
    const std::string by = how_far(small, small ? tried.loss_scale : 1 / tried.loss_scale);
    return small ? fmt::format("scale the loss {}, as a GradScaler does{}", by, or_bf16)
                 : fmt::format("scale the loss {}, or let a GradScaler do so", by);
  }
  const bool fp8 = format != "fp16";
  // A node that casts inside does so as its op is defined.
  const bool casts =
      d.cast && (!finding.op.starts_with(kOnnx) || finding.op.find("Cast") != std::string::npos);
  if (casts || fp8) {
    // A tensor that is only copied until it is widened again is narrow because it is stored so.
    if (tried.fp32 && !fp8 && !tried.only_stored)
      return fmt::format("cast to {} only after {}, where the value is back in range", format,
                         tried.stretch_end);
    return fmt::format(
        "scale the tensor {} before it is stored as {}, and undo that where it is read{}", scale,
        format, bf16 && !fp8 ? ", or store it as bf16" : "");
  }
  if (tried.fp32) {
    return fmt::format("{}{}{}", wide_stretch(finding, d), or_bf16,
                       tried.rescalable ? "; or keep fp16 with halfwatch repair --rescale" : "");
  }
  if (tried.stretch && !tried.bf16)
    return fmt::format(
        "some values fail in a wider format too: rescale the operands of {}, or work with their "
        "logarithms",
        op);
  const bool beyond = tried.replayed && !tried.stretch;
  return fmt::format("{}scale the result of {} {} through its operands{}",
                     beyond ? fmt::format("the true result does not fit {}: ", format) : "", op,
                     scale, or_bf16);
}

}  // namespace

std::string fix_for(const Finding& finding, const Diagnosis& d) {
  const std::string op = called(finding.op, finding.scope);
  const Limits& format = *d.format;
  const std::string operand =
      d.operand < finding.operands.size() ? finding.operands[d.operand].name : "";
  const std::string works =
      d.tried.constant != 0 ? fmt::format(": {} works", number(d.tried.constant)) : "";
  if (d.cause == Cause::lost_updates || is_of_optimizer(d)) {  // state has the weights' dtype
    return fmt::format("keep the weights in fp32, and run the forward pass under {} autocast{}",
                       format.name, has_wide_range(format) ? "" : " with a GradScaler");
  }
  switch (d.cause) {
    case Cause::overflow:
    case Cause::flush:
    case Cause::collapse:
    case Cause::near_limit:
      return fix_for_range(finding, d);
    case Cause::impossible_draw:
      return "convert the weights to a wider format before they are sampled";
    case Cause::mask_overflow:
      return fmt::format("use a mask value that still fits after {}{}", op, works);
    case Cause::flushed_scalar: {
      const std::string wide = wide_stretch(finding, d);
      if (d.tried.constant == 0 || has_wide_range(format))
        return !wide.empty() ? wide
                             : fmt::format(
                                   "rescale the operands of {} and its constant, or work with "
                                   "their logarithms",
                                   op);
      return fmt::format("raise the constant {} to {}{}{}", number(d.value),
                         number(d.tried.constant), wide.empty() ? "" : ", or ", wide);
    }
    case Cause::masked_row:
      return fmt::format("leave one place of each row unmasked{}{}",
                         works.empty() ? "" : ", or mask with a finite value", works);
    case Cause::infinite_operand:
    case Cause::literal_inf_summed:
      return fmt::format("select with where or masked_fill in place of {}{}{}", op,
                         works.empty() ? "" : ", or use a finite value for the Inf", works);
    case Cause::nan_literal:
    case Cause::domain:
    case Cause::pole:
      return fmt::format(
          "keep the operands of {} in its domain; compare() shows if rounding put them outside",
          op);
    case Cause::bad_operand:
      if (!finding.received && finding.step > 0)
        return "repair that tensor; if a step that was not watched has ruined it, resume from "
               "before that step and watch every one";
      return finding.received
                 ? "merge the reports of all ranks to see where it began; if none made it, the "
                   "reduction itself overflowed, so reduce in fp32"
                 : "repair that tensor; if a cast made it infinite, leave it out of the cast";
    case Cause::unwritten_operand:
      return "read only the part that was written, or allocate it with zeros()";
    case Cause::scalar_too_large:
      if (d.tried.constant == 0)
        return "take the value from finfo(tensor.dtype) of the tensor that it goes into";
      return fmt::format(
          "replace {:.8g} with {}: finfo(tensor.dtype).{} of the tensor that it goes into", d.value,
          d.tried.constant, d.value < 0 ? "min" : "max");
    case Cause::mixed_dtypes:
      if (!d.tried.converted)
        return d.tried.fp32
                   ? "run the op with all its operands in fp32"
                   : fmt::format("give '{}' and '{}' the same dtype", operand, d.other_operand);
      return fmt::format("convert '{}' to {}{}", operand, format.name,
                         d.tried.fp32 ? ", or run the op with all its operands in fp32" : "");
    case Cause::no_kernel:
      return fmt::format("convert the operands of {} to {}, and its result back", op,
                         d.tried.fp32 ? "fp32" : "a dtype that it has a kernel for");
    case Cause::rounding:
      return fmt::format("keep the result of {} in fp32, up to {}", op,
                         finding.trail.empty()
                             ? "the op that amplifies its error"
                             : called(finding.trail.back().op, finding.trail.back().scope));
    case Cause::narrow_sum:
      return fmt::format("use fp32 accumulators, or keep {} in fp32", op);
    case Cause::operand_too_large:
    case Cause::operand_too_small:
      return "keep that tensor and this op in fp32, or rescale it";
    case Cause::kept_wide:
      return fmt::format("keep {} in fp32", op);
    case Cause::lost_updates:
    case Cause::lost_squares:
      break;
  }
  return {};
}

}  // namespace halfwatch::detail
