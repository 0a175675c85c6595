#include "remedy/throws.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/thresholds.h"
#include "ops/casts.h"
#include "scan/tensor.h"
#include "shadow/replay.h"
#include "verdict/thrown.h"

namespace halfwatch::detail {

const at::Tensor* dtype_lender(const Step& step) {
  const bool cast = borrows_dtype(*step.op);
  if (!cast && !step.op->is(kShapeOnly)) return nullptr;
  const c10::IValue& arg = step.args[cast ? 1 : 0];
  return arg.isTensor() && is_plain(arg.toTensor()) ? &arg.toTensor() : nullptr;
}

Throws::Sources Throws::follow(const Step& step, c10::ArrayRef<bool> kept, bool lends_wide) {
  Sources sources;
  const Op* promoted = nullptr;
  for (const Value& input : step.inputs) {
    const Op* by = promoted_[input.tensor]->by;
    const Op* writer = input.storage->writer != nullptr ? input.storage->writer : step.op;
    sources.push_back(input.dtype != at::kFloat ? nullptr : kept[sources.size()] ? writer : by);
    if (!input.shape.empty() && by != nullptr) promoted = by;
    reads_model_ |= input.floating() && input.storage->writer == nullptr && !step.op->is(kAdopts);
  }
  bool given_floats = false;
  for (const c10::IValue& arg : step.args) {
    for_each_tensor(arg, [&](const at::Tensor& tensor) {
      given_floats |= tensor.is_floating_point() && !is_wrapped_number(tensor);
    });
  }
  if (const at::Tensor* lender = dtype_lender(step)) {
    promoted = lends_wide ? step.op : promoted_[*lender]->by;
  } else if (step.op->is(kAdopts) || !given_floats) {
    // Data that is drawn or loaded before the model has begun is its input.
    promoted = !reads_model_ && step.op->is(kRandom | kAdopts) ? nullptr : step.op;
  } else if (step.op->is(kCasts) && !step.op->is(kMutates)) {
    promoted = nullptr;
  } else if (step.op->is(kMutates) || step.outputs.empty()) {
    return sources;
  }
  for (const Value& value : step.outputs.empty() ? std::span(step.inputs) : std::span(step.outputs))
    promoted_[value.tensor]->by = value.dtype == at::kFloat ? promoted : nullptr;
  return sources;
}

std::string Throws::call(const Step& step, const Sources& sources, bool report) {
  Storages storages;
  Step narrow(*step.op);
  const std::vector<c10::IValue> args =
      wide_arguments(step, target_, [&](const Value* input, const at::Tensor& given, size_t) {
        const bool kept = !given.is_floating_point() || given.itemsize() == 8 ||
                          (input != nullptr && sources[input - step.inputs.data()] != nullptr);
        at::Tensor tensor = given.to(kept ? given.scalar_type() : target_, false, /*copy=*/true);
        if (input != nullptr) {
          narrow.inputs.emplace_back(tensor, storages[tensor], input->position, input->item);
          narrow.inputs.back().storage->writer = input->storage->writer;
          narrow.inputs.back().storage->writer_index = input->storage->writer_index;
        }
        return tensor;
      });
  try {
    std::ignore = step.model().run(*step.op, args);
    return "";
  } catch (const std::exception& error) {
    std::string message(first_line(error.what()));
    if (!report) return message;
    narrow.args = args;
    narrow.index = step.index;
    narrow.scope = step.scope;
    narrow.frame = step.frame;
    narrow.excluded = step.excluded;
    const auto diagnosis = diagnose_exception(Observed(narrow, &scanner_), message,
                                              std::numeric_limits<int64_t>::max());
    if (!diagnosis) return message;
    analyzer_.origins.commit(
        {{analyzer_.open(narrow, nullptr, *diagnosis),
          Fault{{.effect = Effect::threw, .evidence = Evidence::exception, .message = message}}}});
    return "";
  }
}

std::string Throws::foresee(const Step& step, const Sources& sources) {
  bool plain = true;  // its result may be complex
  for_each_input(*step.op, step.args, [&](const at::Tensor& tensor, size_t /*position*/) {
    plain &= is_plain(tensor) && !tensor.is_complex();
  });
  if (!plain || !step.op->repeatable(step.args)) return "";
  const Op* source = nullptr;
  bool any_narrow = step.float_inputs().empty();
  for (size_t i = 0; i < step.inputs.size(); ++i) {
    if (!step.inputs[i].floating()) continue;
    any_narrow |= sources[i] == nullptr;
    if (sources[i] != nullptr) source = sources[i];
  }
  double largest = 0;
  for (const double scalar : step.scalars())
    largest = std::isfinite(scalar) ? std::max(largest, std::abs(scalar)) : largest;
  const bool too_large = largest > limits(target_).max;
  const bool mixed = source != nullptr && any_narrow && !step.op->is(kAdds | kProduct);
  if (!too_large && !mixed && (step.float_inputs().empty() || !tried_.insert(step.op).second))
    return "";

  const std::string_view name = limits(target_).name;
  const bool fp32_run = std::ranges::none_of(
      step.float_outputs(), [](const Value& output) { return c10::elementSize(output.dtype) < 4; });
  if (largest >= kWideLimit && !fp32_run) return "";  // it can only be finfo(x.dtype)'s
  // An op that makes a tensor may have been told fp32, or the dtype of the model.
  const bool sure = largest < kWideLimit && source == nullptr && !step.float_inputs().empty();
  const Sources none(sources.size(), nullptr);
  if (const std::string message = call(step, none, sure); !message.empty()) {
    return largest >= kWideLimit
               ? fmt::format("it throws in {} unless its constant follows the dtype", name)
               : fmt::format("it may throw in {}: {}", name, message);
  }
  if (!mixed || call(step, sources, /*report=*/false).empty()) return "";
  return fmt::format("it throws in {} if what {} gives stays in fp32", name, source->short_name());
}

}  // namespace halfwatch::detail
