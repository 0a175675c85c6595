#include "verdict/rows.h"

#include "core/quiet.h"
#include "shadow/elements.h"
#include "trace/keep.h"

namespace halfwatch::detail {

void scan_rows_ahead(Step& step, Scanner& scanner) {
  const Op& op = *step.op;
  const Value& output = step.outputs[0];
  const auto probabilities = [](const Value& input) { return input.storage->probabilities; };
  const bool reads_some = std::ranges::any_of(step.inputs, probabilities);
  output.storage->probabilities =
      (op.is(kSoftmax) && op.is(kAlongDim)) || (reads_some && op.is(kCopies | kRandom));
  const bool weighs = reads_some && op.is(kMixes) && output.dtype == at::kHalf;
  if (!(weighs || op.is(kTakesFp8)) || step.compiled || step.inputs.empty()) return;
  const Quiet quiet;
  try {
    scanner.submit(
        op.is(kTakesFp8) ? row_norms(step.inputs[0].tensor, 1) : row_norms(output.tensor, HUGE_VAL),
        step.rows);
  } catch (const c10::Error&) {
    return;  // out of memory, most likely; the question can still be asked later
  }
}

bool output_rows_reach(const Step& step, const Value& output, double least) {
  if (step.rows.stats && !step.op->is(kTakesFp8) && &output == step.outputs.data())
    return !(step.rows.stats->min < least);
  const at::Tensor tensor = intact(step, output);
  return tensor.defined() && every_row_reaches(tensor, least);
}

bool lost_in_rounding(const Step& step, const Value& input, double error, Scanner& scanner) {
  if (input.position > 1 || input.shape.size() != 2 || !std::isfinite(error)) return false;
  std::optional<Stats> sums = input.position == 0 ? step.rows.stats : std::nullopt;
  if (!sums) {
    const at::Tensor tensor = intact(step, input);
    if (!tensor.defined()) return false;
    // The second operand is summed along its columns.
    sums = scanner.try_scan(row_norms(input.position == 0 ? tensor : tensor.t(), 1));
  }
  const auto terms = static_cast<double>(input.shape[1 - input.position]);
  return sums && terms * error <= kTolerance * sums->min;
}

}  // namespace halfwatch::detail
