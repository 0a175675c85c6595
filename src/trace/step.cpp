#include "trace/step.h"

#include "naming/host.h"
#include "scan/tensor.h"
#include "trace/keep.h"

namespace halfwatch::detail {

namespace {

/// A deleter may do nothing. That of a Python parameter is trusted, as loaders map their files.
bool owns_its_memory(const at::Tensor& tensor) {
  return storage_of(tensor)->resizable() ||
         (host() != nullptr && !is_lent(tensor) && tensor.requires_grad() && tensor.is_leaf());
}

at::Tensor shape_only(at::ScalarType dtype, at::IntArrayRef shape) {
  static const auto* const nothing = new c10::Storage(
      c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, at::kCPU), nullptr, false);
  return over(*nothing, dtype, shape, Shape(shape.size(), 0), 0);
}

}  // namespace

at::Tensor shape_only(const at::Tensor& tensor) {
  return shape_only(tensor.scalar_type(), is_plain(tensor) ? tensor.sizes() : at::IntArrayRef());
}

Value::Value(at::Tensor readable, std::shared_ptr<Storage> storage, size_t position, size_t item)
    : Operand{{readable.scalar_type(), covers_storage(readable), readable.storage_offset(),
               readable.numel()},
              {},
              {},
              static_cast<uint32_t>(position),
              static_cast<uint32_t>(item)},
      tensor(std::move(readable)),
      storage(std::move(storage)),
      device(tensor.device()),
      owned(owns_its_memory(tensor)) {
  for (const int64_t size : tensor.sizes()) shape.push_back(size);
  for (const int64_t stride : tensor.strides()) strides.push_back(stride);
}

Scalars Step::scalars() const { return kept ? kept->scalars : scalars_of(*op, args); }

Handling Step::handling(const Value& input) const {
  // `x != x` is a test for NaN.
  const bool with_itself =
      inputs.size() == 2 && !outputs.empty() && outputs[0].dtype == at::kBool &&
      inputs[0].storage == inputs[1].storage && inputs[0].offset == inputs[1].offset &&
      inputs[0].strides == inputs[1].strides;
  return with_itself ? Handling{Handling::tests} : model().handling(*op, args, input.position);
}

bool Step::replayable() const {
  return !opaque &&
         (recorded || (op->formula != nullptr ? op->formula->replayable : op->repeatable(args)));
}

c10::IValue with_tensors(const c10::IValue& argument,
                         c10::function_ref<at::Tensor(const at::Tensor&, size_t)> make) {
  size_t item = 0;
  const auto replace = [&](const c10::IValue& value) -> c10::IValue {
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const size_t place = item++;
    return is_wrapped_number(value.toTensor()) ? value : make(value.toTensor(), place);
  };
  if (!argument.isList() || argument.isIntList()) return replace(argument);
  const c10::impl::GenericList list = argument.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, replace(argument.toListRef()[i]));
  return list;
}

std::vector<c10::IValue> arguments_with(
    const Step& step, c10::function_ref<at::Tensor(const Value*, const at::Tensor&, size_t)> make) {
  std::vector<c10::IValue> args = step.args.vec();
  const Value* next = step.inputs.begin();  // they are in the order of the arguments
  for (size_t i = 0; i < args.size(); ++i) {
    const auto is_next = [&](size_t item) {
      return next != step.inputs.end() && next->position == i && next->item == item;
    };
    if (args[i].isTensor() && !args[i].toTensor().defined() && is_next(0))
      args[i] = shape_only(next->dtype, next->shape);
    args[i] = with_tensors(args[i], [&](const at::Tensor& given, size_t item) {
      return make(is_next(item) ? next++ : nullptr, given, i);
    });
  }
  return args;
}

Scalars scalars_of(const Op& op, Arguments args) {
  Scalars scalars;
  for (size_t i = 0; i < args.size(); ++i) {
    const c10::IValue& arg = args[i];
    if (op.parameters[i].number && (arg.isDouble() || arg.isInt())) {
      scalars.push_back(arg.toScalar().toDouble());
    } else if (arg.isTensor() && op.parameters[i].read && !op.parameters[i].written) {
      // A tensor without dimensions does not widen the result, so it is flushed as a number is.
      const at::Tensor& tensor = arg.toTensor();
      if (!tensor.defined() || !is_plain(tensor) || !tensor.is_cpu() || tensor.dim() != 0 ||
          storage_of(tensor)->nbytes() < tensor.itemsize()) {
        continue;
      }
      if (tensor.scalar_type() == at::kDouble) {
        scalars.push_back(*tensor.const_data_ptr<double>());
      } else if (tensor.scalar_type() == at::kFloat) {
        scalars.push_back(*tensor.const_data_ptr<float>());
      } else if (tensor.scalar_type() == at::kLong && is_wrapped_number(tensor)) {
        scalars.push_back(static_cast<double>(*tensor.const_data_ptr<int64_t>()));
      }
    }
  }
  return scalars;
}

bool has_huge_literal(const Op& op, const Scalars& scalars) {
  return op.formula != nullptr
             ? op.formula->has_huge_literal
             : std::ranges::any_of(scalars, [&](double x) { return op.may_make_mask(x); });
}

void end_write(const Step& step, const Value& output) {
  Storage& storage = *output.storage;
  storage.end_write(*step.op, step.index, output, output.ticket.stats, output.lineage);
  storage.received |= step.collective;
  if (output.garbage) storage.unwritten = output.numel;
  storage.excluded = step.excluded && !output.ticket.stats;
}

}  // namespace halfwatch::detail
