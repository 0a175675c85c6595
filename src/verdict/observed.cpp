#include "verdict/observed.h"

#include "scan/tensor.h"
#include "shadow/elements.h"
#include "torch_private/no_hook.h"
#include "verdict/stats_taint.h"

namespace halfwatch::detail {
namespace {

at::Tensor zeros_by_row(const at::Tensor& fp8) {
  return fp8.to(at::kBFloat16).eq(0).sum(-1, /*keepdim=*/false, at::kFloat);
}

bool is_fp8(const Value& value) { return value.floating() && c10::elementSize(value.dtype) == 1; }

/// An outside tensor is not, if the op reads only a little of it, as of an embedding's table.
bool worth_scanning(const Step& step, const Value& input, const Value& output) {
  const bool reads_all = step.op->formula == nullptr && !step.handling(input).any(Handling::copies);
  return reads_all || input.storage->writer != nullptr ||
         input.numel <= std::max(kSmallTensor, 4 * output.numel) ||
         only_zeros_and_huge(stats_of(output));
}

}  // namespace

const Stats* Observed::exactly(Value& input, bool afresh) const {
  const Stats* recorded = input.known();
  if (scanner_ == nullptr || input.ticket.stats ||
      (recorded != nullptr && recorded->numel == input.numel && !afresh))
    return recorded;
  const at::Tensor tensor = intact(step, input);
  if (tensor.defined()) input.ticket.stats = scanner_->try_scan(tensor);
  if (!input.ticket.stats) return recorded;
  input.storage->scanned_outside(input, *input.ticket.stats);
  return &*input.ticket.stats;
}

const Stats* Observed::covering(Value& input) const {
  const Stats* recorded = input.known();
  return recorded != nullptr ? recorded : exactly(input);
}

bool Observed::rows_reach(const Value& output, double least) const {
  if (step.row_peaks.stats && &output == step.outputs.data())
    return !(step.row_peaks.stats->min < least);
  const at::Tensor tensor = intact(step, output);
  return tensor.defined() && every_row_reaches(tensor, least);
}

double Observed::largest_in_rows_below(const Value& output, double least) const {
  if (step.row_peaks.stats && &output == step.outputs.data() &&
      !(step.row_peaks.stats->min_abs < least))
    return 0;
  const at::Tensor tensor = intact(step, output);
  return tensor.defined() ? detail::largest_in_rows_below(tensor, least) : least;
}

double Observed::most_zeros_in_a_row() const {
  std::optional<Stats>& counts = step.row_zeros.stats;
  const at::Tensor tensor = counts ? at::Tensor() : intact(step, step.inputs[0]);
  if (tensor.defined()) counts = scanner_->try_scan(zeros_by_row(tensor));
  return counts ? counts->max : HUGE_VAL;
}

void Observed::trace() const {
  const Op& op = *step.op;
  for (Value& input : step.float_inputs()) {
    Storage& storage = *input.storage;
    if (input.ticket.stats) storage.scanned_outside(input, *input.ticket.stats);
    // A literal may come in a tensor of its own.
    const Stats* lone = input.numel == 1 && storage.writer == nullptr ? input.known() : nullptr;
    storage.lineage.mask |= lone != nullptr && lone->pos_inf > 0 && step.inputs.size() > 1 &&
                            step.handling(input).any(Handling::copies | Handling::clamps);
  }
  for (Value& output : step.outputs) {
    const Stats stats = stats_of(output);
    const bool deep = stats.min <= -kMaskMagnitude || infinite(stats) > 0;
    Lineage& lineage = output.lineage = {.gradient = op.seeds_gradient(output.numel)};
    bool given_a_mask = false;
    for (Value& input : step.inputs) {
      if (step.recorded || !step.feeds(input, output)) continue;
      const Handling handling = step.handling(input);
      const bool passes = input.floating() && op.passes_mask(input.position);
      if (passes && deep && worth_scanning(step, input, output)) covering(input);
      const Storage& storage = *input.storage;
      lineage.add(op, step.index, output.dtype, input.dtype, input.rank(), input.position,
                  &storage.lineage);
      given_a_mask |= passes && storage.lineage.mask;
      output.garbage |=
          output.floating() && storage.unwritten > 0 && handling.any(Handling::copies);
    }
    lineage.gradient &= step.backward || step.inputs.empty();
    if (!output.floating()) continue;
    if (may_be_mask(stats) && !step.recorded &&
        (given_a_mask || has_huge_literal(op, step.scalars()))) {
      const Range range = ObservedCall(*this, output).result();
      const bool plain = only_zeros_and_huge(stats);
      lineage.mask = range.mask || (given_a_mask && (plain || infinite(stats) > 0));
      lineage.unmasked = range.mask ? std::min(range.peak(), peak(stats)) : plain ? 0 : peak(stats);
    }
    const bool auxiliary = op.is_auxiliary(output.position);
    output.garbage |= auxiliary && stats.nan > 0 && stats_of(step.outputs[0]).nan == 0;  // padding
    output.mask = lineage.mask |= auxiliary && has_non_finite(output);
  }
  for (Value& input : step.float_inputs()) input.mask = input.storage->lineage.mask;
}

ObservedCall::ObservedCall(const Observed& observed, const Value& output)
    : StepCall(observed.step, output), observed_(observed) {
  if (!observed.step.outputs.empty()) first_output = stats_of(observed.step.outputs[0]);
}

Range ObservedCall::range(size_t input) const {
  Step& step = observed_.step;
  Value& value = step.inputs[input];
  const auto& result = static_cast<const Value&>(output);  // NOLINT(*-static-cast-downcast)
  Range range = value.dtype == at::kBool ? whole_numbers(0, 1) : whole_numbers();
  const Stats* stats = !value.floating()                     ? nullptr
                       : worth_scanning(step, value, result) ? observed_.covering(value)
                                                             : value.known();
  if (stats != nullptr) {
    const Lineage& lineage = value.storage->lineage;
    const double most = lineage.mask ? lineage.unmasked : HUGE_VAL;
    const auto unmasked = [&](double x) { return std::isnan(x) ? 0 : std::clamp(x, -most, most); };
    range = {.low = unmasked(stats->min),
             .high = unmasked(stats->max),
             .least = std::isnan(stats->min_abs) ? HUGE_VAL : stats->min_abs,
             .zero = stats->zeros > 0,
             .zeros = stats->numel == value.numel ? static_cast<double>(stats->zeros) : 0,
             .infinite = infinite(*stats) > 0,
             .mask = lineage.mask,
             .mask_peak = peak(*stats) > most ? peak(*stats) : 0};
    if (const auto& taint = value.storage->stats_taint) range.mask_scale = taint->scale;
  } else if (value.floating()) {
    const Limits& format = limits(value.dtype);
    const Lineage& lineage = value.storage->lineage;
    range = within(lineage.mask ? std::min(lineage.unmasked, format.max) : format.max);
    range.least = format.min_subnormal;
    range.infinite = range.mask = lineage.mask;
    range.mask_peak = lineage.mask ? format.max : 0;
  }
  if (!errs()) return range;
  range.error = errors[input].error;
  range.small = errors[input].small;
  if (range.error > 0 && range.small == 0 && stats != nullptr) {
    // A view may read one element many times.
    if (stats->numel == value.numel || std::ranges::count(value.strides, 0) == 0)
      range.off = stats->zeros;
    if (input == 0 && is_fp8(value) && step.model().mixes(op))
      range.off_in_a_row = observed_.most_zeros_in_a_row();
  }
  if (value.whole) range.off = std::min(range.off, errors[input].off);
  return range;
}

std::optional<int64_t> ObservedCall::rows_below(size_t input, int64_t dim, double least) const {
  const at::Tensor tensor = intact(observed_.step, observed_.step.inputs[input]);
  if (!tensor.defined() || tensor.dim() == 0) return std::nullopt;
  return count_rows_below(tensor.transpose(dim, -1), least);
}

at::Tensor ObservedCall::elements(const Operand& tensor) const {
  return on_host(
      intact(observed_.step, static_cast<const Value&>(tensor)));  // NOLINT(*-static-cast-downcast)
}

void scan_rows_ahead(Step& step, Scanner& scanner) {
  if (step.compiled || step.inputs.empty()) return;
  const Op& op = *step.op;
  const Value& output = step.outputs[0];
  const bool reads_weights = std::ranges::any_of(
      step.inputs, [](const Value& input) { return input.storage->probabilities; });
  const bool mixes = step.model().mixes(op);
  output.storage->probabilities = mixes ? op.is(kProbabilities) : reads_weights && op.is(kExact);
  const bool fp8 = is_fp8(step.inputs[0]);
  if (!mixes || output.storage->probabilities ||
      !(fp8 || (reads_weights && output.dtype == at::kHalf)))
    return;
  const NoHookGuard no_hook;
  try {
    scanner.submit(row_peaks(output.tensor), step.row_peaks);
    if (fp8) scanner.submit(zeros_by_row(step.inputs[0].tensor), step.row_zeros);
  } catch (const c10::Error&) {
    return;  // out of memory, most likely; the question can still be asked later
  }
}

}  // namespace halfwatch::detail
