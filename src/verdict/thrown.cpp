// Ops that threw. An exception is filed only if both its message and the operands show the cause.

#include <fmt/format.h>

#include <algorithm>

#include "hook/quiet.h"
#include "report/words.h"
#include "scan/tensor.h"
#include "verdict/judge.h"

namespace halfwatch::detail {
namespace {

std::string lowered(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

bool mentions(std::string_view message, std::initializer_list<std::string_view> phrases) {
  return std::ranges::any_of(
      phrases, [&](std::string_view phrase) { return message.find(phrase) != std::string::npos; });
}

bool says_no_kernel(std::string_view message) {
  return mentions(message, {"not implemented for", "unsupported", "not supported",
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

std::string narrowing(const Step& step, at::ScalarType dtype) {
  for (const Value& input : step.inputs) {
    const Storage& storage = *input.storage;
    if (input.dtype != dtype || storage.narrowed.by == nullptr) continue;
    return fmt::format("; {} (op {}) made the tensor {}", storage.narrowed.by->name,
                       storage.narrowed.index, dtype_name(dtype));
  }
  return {};
}

/// The operand to convert: one of the rarest dtype, and of those the last.
Value* odd_one_out(Step& step) {
  Value* odd = nullptr;
  ptrdiff_t fewest = std::ssize(step.inputs) - 1;
  for (Value& input : step.inputs) {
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

void Judge::thrown(Step& step, std::string_view message) {
  const Quiet quiet;
  last_op_threw_ = true;
  const std::string_view line = first_line(message);
  const std::string text = lowered(line);
  const std::vector<at::ScalarType> dtypes = dtypes_of(step);
  const auto file = [&](Kind kind, std::string reason, std::string remedy) {
    const auto origin = originate(step, kind, std::move(reason));
    origin->finding.remedy = std::move(remedy);
    convict(origin, {}, fmt::format("the op threw: {}", line));
  };

  if (mentions(text, {"without overflow"}) && mentions(text, {"half", "float", "double"})) {
    auto scalars = scalars_of(*step.op, step.args);
    for (Value& input : step.inputs) {
      const Stats* stats = input.shape.empty() ? measure(step, input) : nullptr;
      if (stats != nullptr) scalars.push_back(stats->max);
    }
    for (const at::ScalarType dtype : dtypes) {
      const Limits& format = limits(dtype);
      const auto* scalar = std::ranges::find_if(
          scalars, [&](double x) { return std::isfinite(x) && std::abs(x) > format.max; });
      if (scalar == scalars.end()) continue;
      return file(Kind::scalar_overflow,
                  fmt::format("the scalar {:.8g} is past the {} limit of {:.8g}{}", *scalar,
                              format.name, format.max, narrowing(step, dtype)),
                  "take the value from the limits of the tensor that it goes into, as in "
                  "finfo(tensor.dtype).min");
    }
  }

  const bool about_types = mentions(text, {"type", "half", "float", "double"});
  Value* odd = odd_one_out(step);
  if (odd != nullptr && about_types &&
      !mentions(text, {"not implemented for", "long", "integ", "bool"})) {
    const TensorSummary operand = describe_operand(step, *odd);
    const Value& other = *std::ranges::find_if(
        step.inputs, [&](const Value& input) { return input.dtype != odd->dtype; });
    const std::string wanted = dtype_name(other.dtype);
    return file(Kind::dtype_mismatch,
                fmt::format("operand '{}' is {}, from {}, but '{}' is {}{}", operand.name,
                            operand.dtype, operand.from, step.op->parameters[other.position].name,
                            wanted, narrowing(step, other.dtype)),
                fmt::format("convert '{}' to {}, or run the op with all its operands in fp32",
                            operand.name, wanted));
  }
  for (const at::ScalarType dtype : dtypes) {
    const bool named = mentions(text, {lowered(c10::toString(dtype)), "float16", "low precision"});
    if (!is_narrow(dtype) || !(named || mentions(text, {"double"}))) continue;
    // An op that wants integers is the caller's mistake, which fp32 would not mend.
    const auto wide = message_in_fp32(step, options_.replay_bytes);
    if (named && says_no_kernel(text) ? wide && says_no_kernel(*wide) : wide != "") continue;
    const bool on_gpu = !step.inputs.empty() && step.inputs[0].tensor.is_cuda();
    return file(Kind::unsupported_dtype,
                fmt::format("the op has no {} kernel for the {}{}", dtype_name(dtype),
                            on_gpu ? "GPU" : "CPU", narrowing(step, dtype)),
                fmt::format("convert the operands of {} to fp32, and its result back",
                            step.op->short_name()));
  }
  ledger_.warn(fmt::format("{} threw: {}", step.op->name, line));
}

}  // namespace halfwatch::detail
