#include "verdict/bounds.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>

#include "shadow/replay.h"
#include "shadow/replayer.h"
#include "verdict/fused.h"
#include "verdict/rows.h"

namespace halfwatch::detail {
namespace {

/// A pointwise op of one operand, tried at zero and as far off as a zero can be.
std::optional<Bound> probe(const Step& step, double error) {
  const at::Tensor points = at::empty({3}, at::kDouble);
  std::ranges::copy(std::array{0.0, error, -error}, points.mutable_data_ptr<double>());
  const auto args =
      wide_arguments(step, at::kDouble, [&](const Value* input, const at::Tensor&, size_t) {
        return input != nullptr ? points : at::empty({3}, at::kDouble);
      });
  const std::vector<at::Tensor> results = try_op(*step.op, args);
  if (results.size() != 1 || results[0].numel() != 3) return std::nullopt;
  const at::Tensor values = results[0].to(at::kCPU, at::kDouble);
  const double* at = values.const_data_ptr<double>();
  const double moved = std::fmax(std::abs(at[1] - at[0]), std::abs(at[2] - at[0]));
  if (at[0] != 0 && moved <= kNegligible / 2 * std::abs(at[0])) return Bound{};
  return Bound{moved, at[0] == 0};
}

bool is_bias(const Op& op, const Value& input) {
  return op.parameters[input.position].name == "bias" || (op.is(kAddsBias) && input.position == 0);
}

/// The product of the sizes that an einsum sums over, or 0 if it is no einsum that says.
double einsum_terms(const Step& step) {
  const std::optional<Equation> equation = equation_of(step);
  if (!equation) return 0;
  std::map<char, int64_t> summed;
  for (size_t j = 0; j < step.inputs.size(); ++j) {
    const std::string& letters = equation->inputs[j];
    const Shape& shape = step.inputs[j].shape;
    for (size_t i = 0; i < letters.size(); ++i) {
      if (equation->output.find(letters[i]) != std::string::npos) continue;
      if (letters[i] == '.') return 0;
      const int64_t size = shape[i < letters.find('.') ? i : shape.size() - (letters.size() - i)];
      summed[letters[i]] = std::max(summed[letters[i]], size);
    }
  }
  double terms = 1;
  for (const auto& [letter, size] : summed) terms *= static_cast<double>(size);
  return terms;
}

/// How many of the input's elements one element of a weighted sum can take in.
double terms(const Step& step, const Value& input) {
  const Op& op = *step.op;
  if (op.is(kMatmul | kTakesFp8))
    return step.inputs[op.is(kAddsBias) && step.inputs[0].position == 0].shape.back();
  if (const double count = einsum_terms(step); count > 0) return count;
  if (!op.is(kPerSample) || input.position != 0) return input.numel;
  const Value& weight = step.inputs[1];
  return static_cast<double>(weight.numel) / std::min(weight.shape[0], weight.shape[1]);
}

/// By how much an error in that input can grow. Infinite if no rule says.
double gain(const Operands& operands, const Value& output, std::span<const Bound> bounds,
            size_t i) {
  Step& step = operands.step;
  const Op& op = *step.op;
  Value& input = step.inputs[i];
  const auto size = [&](size_t j) { return operands.peak_of(step.inputs[j]) + bounds[j].error; };
  const auto others = [&](double at_least) {
    double product = 1;
    for (size_t j = 0; j < step.inputs.size(); ++j) {
      if (j != i && step.feeds(step.inputs[j], output) && !is_bias(op, step.inputs[j]))
        product *= std::max(size(j), at_least);
    }
    return product;
  };
  const auto at_most = [&](double count) {
    const Stats* stats = bounds[i].zeros_only ? input.known() : nullptr;
    return stats != nullptr ? std::min<double>(count, stats->zeros) : count;
  };
  const Scalars scalars = step.scalars();
  double scale = 1;
  for (const double scalar : scalars) scale = std::max(scale, std::abs(scalar));

  if (op.is(kCopies | kGuards)) return 1;
  if (op.is(kAdds)) return input.position == 0 && op.short_name() != "rsub" ? 1 : scale;
  if (op.is(kGentle)) return kGentleSlope * scale;
  if (op.short_name() == "lerp" && !op.is(kForeach))  // its weight is the third argument
    return step.inputs.back().position < 2 ? 1 + scale : HUGE_VAL;
  if (op.is(kSums))
    return scale * at_most(op.is(kReduces) ? input.numel / output.numel : input.numel);
  if (op.is(kRandom) &&
      (op.short_name().starts_with("dropout") || op.short_name().starts_with("feature_dropout")) &&
      scalars.size() == 1)
    return 1 / (1 - scalars[0]);
  if (op.is(kScalesGradient)) return i == 0 ? kGentleSlope : 2 * size(0);
  if (op.is(kDivides)) {
    if (i != 0 || op.find("rounding_mode")) return HUGE_VAL;
    if (step.inputs.size() == 1) return scalars.size() == 1 ? 1 / std::abs(scalars[0]) : HUGE_VAL;
    const Stats* divisor = step.inputs[1].floating() ? operands.covering(step.inputs[1]) : nullptr;
    return divisor != nullptr && divisor->zeros == 0 && !op.is(kForeach) ? 1 / divisor->min_abs
                                                                         : HUGE_VAL;
  }
  if (op.is(kProduct))
    return op.is(kPole) || step.inputs.size() + scalars.size() < 2 ? HUGE_VAL : scale * others(0);
  if (op.is(kMixes)) {
    if (is_bias(op, input)) return scale;
    if (op.is(kTakesFp8) && input.position > 1) return HUGE_VAL;  // a scale is in every term
    double count = at_most(terms(step, input));
    if (op.is(kTakesFp8) && input.position == 0 && bounds[i].zeros_only)
      count = std::min(count, most_zeros_in_a_row(step, operands.scanner));
    return scale * count * others(op.is(kBackward) ? 1 : 0);
  }
  if (op.is(kAttention) && step.inputs.size() >= 3) {
    // An error in the scores moves each weight by at most twice as large a share.
    const double scores = i == 3 ? 1 : scale * at_most(input.shape.back()) * size(i == 0 ? 1 : 0);
    return i == 2 ? 1 : 2 * scores * size(2);
  }
  if (op.is(kSoftmax) && op.is(kAlongDim)) return 2;
  return HUGE_VAL;
}

/// Whether a ranking has picked only elements that are too large to be damaged, or be passed.
bool picks_sound_elements(const Operands& operands, const Bound& bound) {
  Step& step = operands.step;
  const double small = bound.small() + bound.error;
  if (const auto& values = step.outputs[0].ticket.stats)
    return values->zeros == 0 && values->min_abs > small;
  const Stats* stats = operands.covering(step.inputs[0]);
  const at::Tensor tensor = intact(step, step.inputs[0]);
  if (step.op->short_name() != "argmax" || stats == nullptr || stats->min < 0 || !tensor.defined())
    return false;
  const int64_t dim = step.args[1].isInt() ? step.args[1].toInt() : -1;
  return step.args[1].isInt()
             ? every_row_reaches(tensor.transpose(dim, -1), 2 * small + stats->min_abs)
             : stats->max > small;
}

}  // namespace

std::optional<Bound> carry(const Operands& operands, const Value& output,
                           std::span<const Bound> bounds) {
  const Step& step = operands.step;
  const Op& op = *step.op;
  if (step.recorded) return bounds[0];
  if (op.formula != nullptr) return fused::carry(operands, bounds);
  const bool multiplies = op.is(kProduct) && step.inputs.size() + step.scalars().size() > 1 &&
                          (!op.is(kPole) || op.is(kDivides));
  if (bounds.size() == 1 && bounds[0].zeros_only && op.is(kPointwise) && !op.is(kForeach) &&
      replayable(step) && (!output.floating() || !(multiplies || op.is(kCopies)))) {
    const std::optional<Bound> probed = probe(step, bounds[0].error);
    return probed && (output.floating() ? std::isfinite(probed->error) : probed->error == 0)
               ? probed
               : std::nullopt;
  }
  if (op.is(kRanks) && bounds.size() == 1 && picks_sound_elements(operands, bounds[0]))
    return Bound{};
  if (!output.floating()) return std::nullopt;
  const bool keeps_zeros = multiplies || (op.is(kCopies | kRandom) && !op.is(kPicks | kAttention));
  Bound carried{0, keeps_zeros};
  for (size_t i = 0; i < bounds.size(); ++i) {
    if (bounds[i].error == 0) continue;
    const double error = bounds[i].error * gain(operands, output, bounds, i);
    carried.error = op.is(kCopies) ? std::max(carried.error, error) : carried.error + error;
    carried.zeros_only &= bounds[i].zeros_only;
  }
  return std::isfinite(carried.error) ? std::optional(carried) : std::nullopt;
}

}  // namespace halfwatch::detail
