#include "verdict/disorder.h"

#include "scan/tensor.h"
#include "shadow/replay.h"
#include "trace/keep.h"
#include "verdict/true_values.h"

namespace halfwatch::detail {

bool mark_disorder(ShadowTaint& taint) {
  const ShadowTaint::DeferredReplay& how = *taint.deferred;
  const Step& step = *how.step;
  const Value& output = step.outputs[how.output];
  const c10::IValue& descending = step.op->argument(step.args, "descending");
  if (!descending.isBool() || output.floating() || !taint.budget().shortcuts ||
      output.numel < taint.budget().dense_from || step.inputs.size() != 1 || !how.operands[0] ||
      std::isinf(how.operands[0]->bound.error) || output.shape.empty())
    return false;
  ShadowTaint& operand = *how.operands[0];
  const Value& input = step.inputs[0];
  const at::Tensor given = intact(step, input);
  const at::Tensor order = intact(step, output);
  const int64_t last = output.rank() - 1;
  const int64_t dim = step.op->argument(step.args, "dim").toInt();
  if (!given.defined() || !order.defined() || !output.whole || !order.is_contiguous() ||
      (dim != -1 && dim != last) || !input.floating())
    return false;
  const Cut rows{axes_of(input, 0, last), axes_of(input, last, last + 1)};
  const auto first_row = [](const at::Tensor& tensor) {
    return tensor.as_strided({1, tensor.size(-1)}, {0, tensor.stride(-1)});
  };
  TrueValues values(taint.budget().bytes);
  const Estimate truth =
      values.of(operand, {rows, input.strides, input.offset, {0, 1}}, in_fp64(first_row(given)));
  if (truth.slack.defined() || input.shape[last] < 2) return false;
  const at::Tensor steps = truth.values.gather(1, first_row(order)).diff();
  if (!((descending.toBool() ? steps : steps.neg()).amax().item<double>() > 0)) return false;
  // No true value of a suspect passes a larger element.
  const double most = just_above(operand.bound.small + operand.bound.error, limits(input.dtype));
  Marks marks(output.numel, taint.budget().patches.room(), output.device);
  if (!marks.add(0, given.abs().le(most).gather(last, order).flatten())) return false;
  taint.mark(std::move(marks));
  return true;
}

bool picks_no_marks(const ShadowTaint& taint) {
  const ShadowTaint::DeferredReplay& how = *taint.deferred;
  const Step& step = *how.step;
  if (!step.op->is(kPicks) || step.op->is(kMutates) || step.inputs.size() < 2 ||
      how.candidates.size() != 1 || !how.operands[0] || !how.operands[0]->marks)
    return false;
  const Value& from = step.inputs[0];
  const at::Tensor marked =
      how.operands[0]->marks->off_in({uncut(from), from.strides, from.offset, {0, 1}});
  if (!marked.defined()) return false;
  const std::vector<at::Tensor> picked = try_op(
      *step.op, arguments_with(step, [&](const Value* input, const at::Tensor& given, size_t) {
        return input == &from ? marked : input != nullptr ? intact(step, *input) : given;
      }));
  return picked.size() == 1 && picked[0].count_nonzero().item<int64_t>() == 0;
}

}  // namespace halfwatch::detail
