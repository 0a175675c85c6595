// Ops that threw. An exception is filed only if both its message and the operands show the cause.

#include <algorithm>

#include "core/quiet.h"
#include "scan/tensor.h"
#include "shadow/replay.h"
#include "verdict/judge.h"

namespace halfwatch::detail {
namespace {

std::string lowered(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

bool says_no_kernel(std::string_view message) {
  return contains_any(message, {"not implemented for", "unsupported", "not supported",
                                "doesn't support", "does not support"});
}

/// The message that the op throws in fp32, "" if it runs, and nothing if it cannot be tried.
std::optional<std::string> message_in_fp32(const Step& step, int64_t budget) {
  const auto args = widen(*step.op, step.args, at::kFloat, budget,
                          [](const at::Tensor& operand) { return operand; });
  if (!args) return std::nullopt;
  try {
    call_op(*step.op, *args);
    return "";
  } catch (const std::exception& error) {
    return lowered(first_line(error.what()));
  }
}

/// The floating dtypes that the op works in: those of its tensors, and any that it is asked for.
std::vector<at::ScalarType> dtypes_of(const Step& step) {
  std::vector<at::ScalarType> dtypes;
  for (size_t i = 0; i < step.args.size(); ++i) {
    if (step.op->parameters[i].dtype && step.args[i].isInt())
      dtypes.push_back(step.args[i].toScalarType());
    for_each_tensor(step.args[i], [&](const at::Tensor& tensor) {
      if (!is_wrapped_number(tensor)) dtypes.push_back(tensor.scalar_type());
    });
  }
  if (step.autocast) dtypes.push_back(*step.autocast);
  std::erase_if(dtypes, [](at::ScalarType dtype) { return !format_of(dtype); });
  return dtypes;
}

bool is_narrow(at::ScalarType dtype) { return encoding(format_of(dtype).value()).bytes < 4; }

/// The operand to convert: one of the rarest dtype, and of those the last.
Value* odd_one_out(Step& step) {
  Value* odd = nullptr;
  ptrdiff_t fewest = std::ranges::distance(step.float_inputs()) - 1;
  for (Value& input : step.float_inputs()) {
    const ptrdiff_t alike = std::ranges::count(step.inputs, input.dtype, &Value::dtype);
    const bool weight =
        odd != nullptr && alike == fewest && step.op->parameters[input.position].name == "weight";
    if (alike > fewest || weight) continue;
    odd = &input;
    fewest = alike;
  }
  return odd;
}

}  // namespace

bool Judge::thrown(Step& step, std::string_view message) {
  const Quiet quiet;
  cut_short_ = true;
  const std::string text = lowered(first_line(message));
  const std::vector<at::ScalarType> dtypes = dtypes_of(step);
  const auto file = [&](Diagnosis diagnosis, at::ScalarType dtype) {
    diagnosis.format = &limits(dtype);
    for (const Value& input : step.inputs | std::views::reverse) {
      const Narrowed& narrowed = input.storage->narrowed;
      diagnosis.on_gpu |= on_gpu(input);
      if (input.dtype != dtype || narrowed.by == nullptr) continue;
      diagnosis.narrowed_by = narrowed.by->name;
      diagnosis.narrowed_at = narrowed.index;
    }
    docket.convict(open(step, nullptr, std::move(diagnosis)),
                   {.effect = Effect::threw,
                    .evidence = Evidence::exception,
                    .message = std::string(first_line(message))});
    return true;
  };

  if (contains_any(text, {"without overflow"}) && contains_any(text, {"half", "float", "double"})) {
    Scalars scalars = step.scalars();
    for (Value& input : step.float_inputs()) {
      const Stats* stats = input.shape.empty() ? Operands(step, scanner_).exactly(input) : nullptr;
      if (stats != nullptr) scalars.push_back(stats->max);
    }
    for (const at::ScalarType dtype : dtypes) {
      const auto* scalar = std::ranges::find_if(
          scalars, [&](double x) { return std::isfinite(x) && std::abs(x) > limits(dtype).max; });
      if (scalar != scalars.end())
        return file({.cause = Cause::scalar_too_large, .value = *scalar}, dtype);
    }
  }

  const Value* odd = odd_one_out(step);
  if (odd != nullptr && contains_any(text, {"type", "half", "float", "double"}) &&
      !contains_any(text, {"not implemented for", "long", "integ", "bool"})) {
    const Value& other = *std::ranges::find_if(step.inputs, [&](const Value& input) {
      return input.floating() && input.dtype != odd->dtype;
    });
    return file({.cause = Cause::mixed_dtypes,
                 .operand = static_cast<size_t>(odd - step.inputs.data()),
                 .other_operand = step.op->parameters[other.position].name},
                other.dtype);
  }
  for (const at::ScalarType dtype : dtypes) {
    const bool named =
        contains_any(text, {lowered(c10::toString(dtype)), "float16", "low precision"});
    if (!is_narrow(dtype) || !(named || contains_any(text, {"double"}))) continue;
    // An op that wants integers is the caller's mistake, which fp32 would not mend.
    const auto wide = message_in_fp32(step, options_.replay_bytes);
    if (named && says_no_kernel(text) ? wide && says_no_kernel(*wide) : wide != "") continue;
    return file({.cause = Cause::no_kernel}, dtype);
  }
  return false;
}

}  // namespace halfwatch::detail
