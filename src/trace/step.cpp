#include "trace/step.h"

#include <ATen/EmptyTensor.h>

#include "core/quiet.h"
#include "scan/tensor.h"
#include "trace/estimate.h"

namespace halfwatch::detail {

at::Tensor over(c10::Storage memory, at::ScalarType dtype, at::IntArrayRef shape,
                at::IntArrayRef strides, int64_t offset) {
  const auto key = memory.device_type() == at::kCUDA ? at::DispatchKey::CUDA : at::DispatchKey::CPU;
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(memory), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, offset);
  return tensor;
}

namespace {

at::Tensor over(c10::Storage memory, const Value& value) {
  return detail::over(std::move(memory), value.dtype, value.shape, value.strides, value.offset);
}

at::Tensor shape_only(const at::Tensor& tensor) {
  static const auto* const nothing = new c10::Storage(
      c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, at::kCPU), nullptr, false);
  const at::IntArrayRef shape = is_plain(tensor) ? tensor.sizes() : at::IntArrayRef();
  return detail::over(*nothing, tensor.scalar_type(), shape, Shape(shape.size(), 0), 0);
}

void charge(Step& step, const at::Tensor& held) {
  const c10::StorageImpl* memory = storage_of(held);
  step.kept->charges.emplace_back(*step.kept->budget, memory,
                                  static_cast<int64_t>(memory->nbytes()));
}

template <class Fn>
void for_each_value(Step& step, const Fn& fn) {
  for (Value& input : step.inputs) fn(input);
  for (Value& output : step.outputs) fn(output);
}

void enlist(const std::shared_ptr<Step>& step, Storage& storage) {
  auto& keepers = storage.keepers;
  if (keepers.size() == keepers.capacity()) {
    std::erase_if(keepers, [](const auto& keeper) { return keeper.expired(); });
    keepers.reserve(2 * keepers.size());
  }
  keepers.push_back(step);
}

}  // namespace

Value::Value(at::Tensor readable, std::shared_ptr<Storage> storage, size_t position, size_t item)
    : Extent{readable.scalar_type(), covers_storage(readable), readable.storage_offset(),
             readable.numel()},
      tensor(std::move(readable)),
      storage(std::move(storage)),
      shape(tensor.sizes().begin(), tensor.sizes().end()),
      strides(tensor.strides().begin(), tensor.strides().end()),
      position(static_cast<uint32_t>(position)),
      item(static_cast<uint32_t>(item)) {}

Scalars Step::scalars() const { return kept ? kept->scalars : scalars_of(*op, args); }

std::shared_ptr<Step> keep(const Step& step, Budget& budget, bool hold_outputs) {
  auto copy = std::make_shared<Step>(step);
  copy->kept = std::make_shared<Step::Kept>(
      arguments_with(step, [](const Value*, const at::Tensor& argument,
                              size_t) { return shape_only(argument); }),
      step.scalars(), &budget);
  copy->args = copy->kept->args;
  copy->results = {};
  copy->stack = step.call_stack();
  copy->frame = nullptr;
  for_each_value(*copy, [&](Value& value) {
    const at::Tensor tensor = std::exchange(value.tensor, {});
    if (value.saved.defined()) charge(*copy, value.saved);
    if (!tensor.defined() || value.saved.defined()) return;
    if (!step.kept && !tensor.is_inference()) {
      value.counter = tensor.unsafeGetTensorImpl()->version_counter();
      value.version = value.counter.current_version();
    }
    enlist(copy, *value.storage);
    const bool overwritten = !value.output && value.storage->last_write >= step.serial;
    if (overwritten || (value.output && !hold_outputs) || value.storage->weight != nullptr) return;
    value.tensor = over(tensor.storage(), value);
    // Weights and inputs would be alive without us.
    if (value.storage->last_write >= 0) charge(*copy, tensor);
  });
  return copy;
}

void save_for_keepers(Storage& storage, int64_t most_bytes, const Value* last) {
  for (const auto& keeper : std::exchange(storage.keepers, {})) {
    const std::shared_ptr<Step> step = keeper.lock();
    if (!step) continue;
    for_each_value(*step, [&](Value& value) {
      if (value.storage.get() != &storage || value.saved.defined()) return;
      const at::Tensor tensor = intact(*step, value);
      value.tensor.reset();
      if (!tensor.defined() || value.numel * tensor.element_size() > most_bytes) return;
      const bool same = last != nullptr && last->saved.defined() && last->dtype == value.dtype &&
                        last->offset == value.offset && last->shape == value.shape &&
                        last->strides == value.strides;
      const Quiet quiet;
      value.saved = same ? last->saved : tensor.clone();
      last = &value;
      charge(*step, value.saved);
    });
  }
}

at::Tensor intact(const Step& step, const Value& value) {
  if (value.saved.defined()) return value.saved;
  if (value.storage->last_write >= step.serial + (value.output ? 1 : 0)) return {};
  if (value.counter.enabled() && value.counter.current_version() != value.version) return {};
  if (!step.kept) return value.tensor;
  const c10::Storage memory(value.storage->weak.lock());
  // It may have been shrunk, as FSDP does to a weight after its layer.
  const size_t needed = at::detail::computeStorageNbytes(
      value.shape, value.strides, c10::elementSize(value.dtype), value.offset);
  if (!memory || needed > memory.nbytes()) return {};
  return value.tensor.defined() ? value.tensor : over(memory, value);
}

at::Tensor contents(const Storage& storage) {
  const c10::Storage memory(storage.weak.lock());
  const at::ScalarType dtype = storage.scanned.dtype;
  if (!memory || !format_of(dtype)) return {};
  return over(memory, dtype, {static_cast<int64_t>(memory.nbytes() / c10::elementSize(dtype))}, {1},
              0);
}

std::vector<c10::IValue> arguments_with(
    const Step& step, c10::function_ref<at::Tensor(const Value*, const at::Tensor&, size_t)> make) {
  std::vector<c10::IValue> args = step.args.vec();
  const Value* next = step.inputs.begin();  // they are in the order of the arguments
  const auto replace = [&](const c10::IValue& value, size_t position, size_t item) -> c10::IValue {
    if (!value.isTensor() || !value.toTensor().defined() || is_wrapped_number(value.toTensor()))
      return value;
    const bool read = next != step.inputs.end() && next->position == position && next->item == item;
    return make(read ? next++ : nullptr, value.toTensor(), position);
  };
  for (size_t i = 0; i < args.size(); ++i) {
    if (args[i].isList() && !args[i].isIntList()) {
      c10::impl::GenericList list = args[i].toList().copy();
      for (size_t j = 0, item = 0; j < list.size(); ++j) {
        const c10::IValue& entry = args[i].toListRef()[j];
        if (entry.isTensor() && entry.toTensor().defined()) list.set(j, replace(entry, i, item++));
      }
      args[i] = list;
    } else {
      args[i] = replace(args[i], i, 0);
    }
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

Provenance provenance_of(const Step& step, const Value& output) {
  Lineage lineage(*step.op, step.index, output.dtype);
  for (const Value& input : step.float_inputs()) {
    if (step.feeds(input, output))
      lineage.add(input.dtype, std::ssize(input.shape), input.position, input.storage.get());
  }
  const std::optional<Stats>& stats = output.ticket.stats;
  Provenance found = lineage.result(stats, [&] { return step.scalars(); });
  if (step.op->formula != nullptr)
    found.mask = stats && Lineage::may_be_mask(*stats) && estimate(step).mask;
  return found;
}

void end_write(const Step& step, const Value& output) {
  output.storage->end_write(*step.op, step.index, output, output.ticket.stats, output.from);
  output.storage->excluded = step.excluded && !output.ticket.stats;
}

}  // namespace halfwatch::detail
