#include "verdict/thrown.h"

#include <algorithm>

#include "scan/tensor.h"
#include "shadow/replay.h"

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

/// The message that the op throws with its floating-point tensors in `dtype`, and with `literal` in
/// place of its numbers of that size. "" if it runs, and nothing if it cannot be tried.
std::optional<std::string> message_in(const Step& step, at::ScalarType dtype, int64_t budget,
                                      std::pair<double, double> literal = {}) {
  auto args = widen(*step.op, step.args, dtype, budget, [&](const at::Tensor& operand) {
    return operand.dim() == 0 && operand.item<double>() == literal.first
               ? operand.new_full({}, literal.second)
               : operand;
  });
  if (!args) return std::nullopt;
  for (c10::IValue& arg : *args) {
    if (literal.first == 0 || number_in(arg) != literal.first) continue;
    arg = arg.isTensor() ? c10::IValue(arg.toTensor().new_full({}, literal.second, dtype))
                         : literal.second;
  }
  try {
    std::ignore = step.model().run(*step.op, *args);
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

std::optional<Diagnosis> diagnose_exception(const Observed& observed, std::string_view message,
                                            int64_t budget) {
  Step& step = observed.step;
  const std::string text = lowered(first_line(message));
  const std::vector<at::ScalarType> dtypes = dtypes_of(step);
  const auto file = [&](Diagnosis diagnosis, at::ScalarType dtype) {
    diagnosis.format = &limits(dtype);
    for (const Value& input : step.inputs | std::views::reverse) {
      const Narrowed& narrowed = input.storage->lineage.narrowed;
      diagnosis.on_gpu |= on_gpu(input);
      if (input.dtype != dtype || narrowed.by == nullptr) continue;
      diagnosis.narrowed_by = narrowed.by->name;
      diagnosis.narrowed_at = narrowed.index;
    }
    return diagnosis;
  };
  const auto runs_in = [&](at::ScalarType dtype) { return message_in(step, dtype, budget) == ""; };

  if (contains_any(text, {"without overflow"}) && contains_any(text, {"half", "float", "double"})) {
    Scalars scalars = step.scalars();
    for (Value& input : step.float_inputs()) {
      const Stats* stats = input.shape.empty() ? observed.exactly(input) : nullptr;
      if (stats != nullptr) scalars.push_back(stats->max);
    }
    for (const at::ScalarType dtype : dtypes) {
      const auto* scalar = std::ranges::find_if(
          scalars, [&](double x) { return std::isfinite(x) && std::abs(x) > limits(dtype).max; });
      if (scalar == scalars.end()) continue;
      const double limit = std::copysign(limits(dtype).max, *scalar);
      const bool works = message_in(step, dtype, budget, {*scalar, limit}) == "";
      return file({.cause = Cause::scalar_too_large,
                   .value = *scalar,
                   .tried = {.constant = works ? limit : 0}},
                  dtype);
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
                 .other_operand = step.op->parameters[other.position].name,
                 .tried = {.fp32 = runs_in(at::kFloat), .converted = runs_in(other.dtype)}},
                other.dtype);
  }
  for (const at::ScalarType dtype : dtypes) {
    const bool named =
        contains_any(text, {lowered(c10::toString(dtype)), "float16", "low precision"});
    if (!is_narrow(dtype) || !(named || contains_any(text, {"double"}))) continue;
    // An op that wants integers is the caller's mistake, which fp32 would not mend.
    const auto wide = message_in(step, at::kFloat, budget);
    if (named && says_no_kernel(text) ? wide && says_no_kernel(*wide) : wide != "") continue;
    return file({.cause = Cause::no_kernel, .tried = {.fp32 = wide == ""}}, dtype);
  }
  return std::nullopt;
}

}  // namespace halfwatch::detail
