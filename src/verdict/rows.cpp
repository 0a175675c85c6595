#include "verdict/rows.h"

#include "core/quiet.h"
#include "shadow/elements.h"
#include "trace/keep.h"

namespace halfwatch::detail {
namespace {

at::Tensor zeros_by_row(const at::Tensor& fp8) {
  return fp8.to(at::kBFloat16).eq(0).sum(-1, /*keepdim=*/false, at::kFloat);
}

}  // namespace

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
    scanner.submit(row_peaks(output.tensor), step.row_peaks);
    if (op.is(kTakesFp8)) scanner.submit(zeros_by_row(step.inputs[0].tensor), step.row_zeros);
  } catch (const c10::Error&) {
    return;  // out of memory, most likely; the question can still be asked later
  }
}

bool output_rows_reach(const Step& step, const Value& output, double least) {
  if (step.row_peaks.stats && &output == step.outputs.data())
    return !(step.row_peaks.stats->min < least);
  const at::Tensor tensor = intact(step, output);
  return tensor.defined() && every_row_reaches(tensor, least);
}

double most_zeros_in_a_row(Step& step, Scanner& scanner) {
  std::optional<Stats>& counts = step.row_zeros.stats;
  const at::Tensor tensor = counts ? at::Tensor() : intact(step, step.inputs[0]);
  if (tensor.defined()) counts = scanner.try_scan(zeros_by_row(tensor));
  return counts ? counts->max : HUGE_VAL;
}

}  // namespace halfwatch::detail
