#include "verdict/fix_trial.h"

#include <algorithm>

#include "ops/exponents.h"
#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

using Corrections = std::vector<Evaluator::Correction>;

/// The narrowest dtype that the step has a kernel for.
at::ScalarType working_dtype(const Step& step, const Value& output) {
  for (const at::ScalarType dtype : {at::kHalf, at::kBFloat16}) {
    if (output.dtype == dtype || std::ranges::count(step.inputs, dtype, &Value::dtype) > 0)
      return dtype;
  }
  return at::kFloat;
}

/// The corrections, each followed by `change(input, held, truth)` of every value. An input
/// that has none is left alone unless it is `wanted`, since to go through a weight takes long.
template <class Change>
Corrections changed(const Step& step, Replayer::Correct correct, Change change,
                    bool (*wanted)(const Value&) = nullptr) {
  Corrections all(step.inputs.size());
  for (const Value& input : step.float_inputs()) {
    const size_t i = &input - step.inputs.data();
    if ((correct.empty() || !correct[i]) && (wanted == nullptr || !wanted(input))) continue;
    all[i] = [&input, change, first = correct.empty() ? nullptr : correct[i]](auto offsets,
                                                                              auto values) mutable {
      const std::vector<double> held(values.begin(), values.end());
      if (first) first(offsets, values);
      for (size_t j = 0; j < held.size(); ++j) values[j] = change(input, held[j], values[j]);
      return true;
    };
  }
  return all;
}

}  // namespace

Trial trial_by_size(const Value& output, const Sample& sample, bool overflow) {
  const auto fits = [&](double size, const Limits& format) {
    return size <= format.max && (overflow || size == 0 || size >= format.min_normal);
  };
  const bool wide = fits(sample.size, limits(Format::bf16));
  return {.fits = !output.floating() || fits(sample.size, limits(output.dtype)),
          .fp32 = wide,
          .bf16 = wide};
}

Trial try_fixes(Replayer& replayer, const Step& step, const Value& output, const Sample& sample,
                std::vector<int64_t> parts, Replayer::Correct correct, const Diagnosis& origin,
                bool own) {
  parts.push_back(sample.part);
  std::ranges::sort(parts);
  parts.erase(std::ranges::unique(parts).begin(), parts.end());
  const std::vector<double> truth = replayer.run_in(at::kDouble, parts, correct);
  // Each element is held to the largest of its part, and the sample, unless it is mixed, to itself.
  const size_t each = truth.size() / parts.size();
  std::vector<double> scales(truth.size());
  for (size_t first = 0; first < truth.size(); first += each) {
    double largest = 0;
    for (const double value : std::span(truth).subspan(first, each))
      largest = std::isinf(value) ? largest : std::fmax(largest, std::abs(value));
    std::fill_n(scales.begin() + first, each, largest);
    if (parts[first / each] == sample.part && !step.model().mixes(*step.op))
      scales[first + sample.index] = std::abs(truth[first + sample.index]);
  }
  const auto agrees = [&](const std::vector<double>& values, double factor = 1,
                          double share = kTolerance) {
    for (size_t i = 0; i < values.size() && values.size() == truth.size(); ++i) {
      if (std::isfinite(truth[i]) &&
          !(std::abs(values[i] / factor - truth[i]) <= share * scales[i]))
        return false;
    }
    return !values.empty() && values.size() == truth.size();
  };
  const auto works_in = [&](at::ScalarType dtype) {
    return agrees(replayer.run_in(dtype, parts, correct));
  };

  const bool up = kind_of(origin.cause) == Kind::underflow;
  Trial trial = trial_by_size(output, sample, !up);
  const at::ScalarType dtype = working_dtype(step, output);
  trial.fp32 = trial.fp32 && works_in(at::kFloat);
  trial.bf16 = trial.bf16 && works_in(at::kBFloat16);
  trial.rescalable = !step.backward && may_be_rescaled(*step.op, step.args);
  if (!own) {
    trial.as_is = works_in(dtype);
    // Other data would round otherwise, so it must not be by luck that bf16 has worked.
    for (const double first : {kNegligible / 2, -kNegligible / 2}) {
      auto rounded = [step = first](const Value&, double held, double value) mutable {
        return value == held ? value : value * (1 + (step = -step));
      };
      trial.bf16 = trial.bf16 &&
                   agrees(replayer.run_in(at::kDouble, parts, changed(step, correct, rounded)));
    }
    const auto doubled = [](const Value&, double held, double value) {
      return value == held ? value : 2 * value;
    };
    trial.any_constant =
        agrees(replayer.run_in(at::kDouble, parts, changed(step, correct, doubled)), 1, kWideNoise);
    return trial;
  }

  const Limits& format = *origin.format;
  if (origin.cause == Cause::flushed_scalar) {
    const double raised = std::copysign(1.01 * format.min_normal, origin.value);
    const auto values = replayer.run_in(dtype, parts, correct,
                                        [&](double x) { return x == origin.value ? raised : x; });
    trial.constant = raised;
    trial.any_constant = agrees(values);
  }
  const auto is_gradient = [](const Value& input) { return input.storage->lineage.gradient; };
  if (step.backward && dtype == at::kHalf && std::ranges::any_of(step.inputs, is_gradient)) {
    const double steps = bits_to_fit(sample.size, format, up);
    const double factor = std::exp2(up ? steps : -steps);
    const auto scaled = [&](const Value& input, double, double value) {
      return is_gradient(input) ? factor * value : value;
    };
    if (peak(stats_of(output)) * factor <= format.max &&
        agrees(replayer.run_in(dtype, parts, changed(step, correct, scaled, is_gradient)), factor))
      trial.loss_scale = factor;
  }
  return trial;
}

double try_finite_mask(Replayer& replayer, const Step& step, const Value& output, int64_t part) {
  const auto finite = [](double x) { return std::isinf(x) ? std::copysign(kUsualMask, x) : x; };
  const auto values =
      replayer.run_in(working_dtype(step, output), {&part, 1},
                      changed(
                          step, {}, [&](const Value&, double held, double) { return finite(held); },
                          [](const Value&) { return true; }),
                      finite);
  const bool works =
      !values.empty() && std::ranges::all_of(values, [](double x) { return std::isfinite(x); });
  return works ? -kUsualMask : 0;
}

Tried summary_of(std::span<const std::optional<Trial>> trials) {
  const auto tried = trials.first(
      std::ranges::find(trials, false, &std::optional<Trial>::has_value) - trials.begin());
  const auto all = [](auto some, bool Trial::* works) {
    return std::ranges::all_of(some, [&](const auto& trial) { return (*trial).*works; });
  };
  // The stretch ends where the value fits again, and no later op fails as it is.
  size_t end = tried.size() - 1;
  while (end > 0 && tried[end]->as_is) --end;
  while (end < tried.size() && !tried[end]->fits) ++end;
  const bool ends = end < tried.size();
  const bool any_constant =
      std::ranges::any_of(tried, [](const auto& trial) { return trial->any_constant; });
  return {.replayed = true,
          .stretch = ends ? std::optional(end) : std::nullopt,
          .fp32 = ends && all(tried.first(end + 1), &Trial::fp32),
          .bf16 = (ends || tried.size() == trials.size()) && all(tried, &Trial::bf16),
          .rescalable = ends && all(tried.first(end + 1), &Trial::rescalable),
          .constant = any_constant ? tried[0]->constant : 0,
          .loss_scale = tried[0]->loss_scale};
}

}  // namespace halfwatch::detail
