#include "verdict/step.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include "hook/quiet.h"
#include "scan/tensor.h"

namespace halfwatch::detail {

Value::Value(at::Tensor readable, std::shared_ptr<Storage> storage, size_t position)
    : tensor(std::move(readable)),
      storage(std::move(storage)),
      shape(tensor.sizes().begin(), tensor.sizes().end()),
      numel(tensor.numel()),
      offset(tensor.storage_offset()),
      position(static_cast<uint32_t>(position)),
      dtype(tensor.scalar_type()),
      whole(covers_storage(tensor)) {}

at::Tensor recover(const Value& value) {
  if (value.tensor.defined()) return value.tensor;
  const c10::Storage storage(value.storage->weak.lock());
  if (!storage || value.strides.size() != value.shape.size()) return {};
  // set_ would allocate for a storage that has been shrunk.
  const size_t needed = at::detail::computeStorageNbytes(
      value.shape, value.strides, c10::elementSize(value.dtype), value.offset);
  if (needed > storage.nbytes()) return {};
  const Quiet quiet;
  return at::empty({0}, at::TensorOptions(value.dtype).device(storage.device()))
      .set_(storage, value.offset, value.shape, value.strides);
}

at::Tensor intact(const Step& step, const Value& value) {
  if (value.saved.defined()) return value.saved;
  if (value.storage->last_write >= step.serial + (value.output ? 1 : 0)) return {};
  if (value.tensor.defined() && value.version && value.tensor._version() != *value.version)
    return {};
  return recover(value);
}

c10::SmallVector<double, 4> scalars_of(const Op& op, Arguments args) {
  c10::SmallVector<double, 4> scalars;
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

}  // namespace halfwatch::detail
