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
    scanner.submit(row_norms(output.tensor, HUGE_VAL), step.rows);
  } catch (const c10::Error&) {
    return;  // out of memory, most likely; the question can still be asked later
  }
}

bool output_rows_reach(const Step& step, const Value& output, double least) {
  if (step.rows.stats && &output == step.outputs.data()) return !(step.rows.stats->min < least);
  const at::Tensor tensor = intact(step, output);
  return tensor.defined() && every_row_reaches(tensor, least);
}

}  // namespace halfwatch::detail
