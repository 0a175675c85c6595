#include "trace/sketch.h"

#include "core/recycle.h"
#include "scan/tensor.h"
#include "trace/keep.h"

namespace halfwatch::detail {
namespace {

Value value_from(Sketch::Operand& operand) {
  Value value(over(operand.held, operand.dtype, operand.sizes(),
                   {operand.strides.data(), operand.rank}, operand.offset),
              std::move(operand.storage), operand.position);
  value.whole = operand.whole;
  value.tensor.reset();
  value.held = std::move(operand.held);
  value.address = operand.address;
  value.counter = std::move(operand.counter);
  value.version = operand.version;
  return value;
}

}  // namespace

Sketch::Operand::Operand(const at::Tensor& tensor, std::shared_ptr<Storage> storage,
                         size_t position)
    : Extent{tensor.scalar_type(), covers_storage(tensor), tensor.storage_offset(), tensor.numel()},
      storage(std::move(storage)),
      held(tensor.unsafeGetTensorImpl()->unsafe_storage()),
      address(address_of(*storage_of(tensor))),
      counter(tensor.unsafeGetTensorImpl()->version_counter()),
      version(counter.enabled() ? counter.current_version() : 0),
      position(static_cast<uint16_t>(position)),
      rank(static_cast<uint16_t>(tensor.dim())) {
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef steps = tensor.strides();
  for (size_t d = 0; d < rank; ++d) shape[d] = sizes[d], strides[d] = steps[d];
}

StepPtr step_from(Sketch&& sketch, Budget& budget) {
  StepPtr step = make_recycled<Step>(*sketch.op);
  step->serial = sketch.serial;
  step->index = sketch.index;
  step->training_step = sketch.training_step;
  step->scope = std::move(sketch.scope);
  step->stack = std::move(sketch.stack);
  step->backward = sketch.backward;
  step->differentiated = sketch.differentiated;
  step->fp16_sums = sketch.fp16_sums;
  step->args = sketch.args;
  for (size_t i = 0; i < sketch.inputs().size(); ++i)
    step->inputs.push_back(value_from(sketch.operands[i]));
  step->outputs.push_back(value_from(sketch.operands.back()));
  step->outputs[0].output = true;
  step->outputs[0].ticket = sketch.ticket;
  keep(step, budget, Until::analyzed);
  return step;
}

}  // namespace halfwatch::detail
