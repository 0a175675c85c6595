#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <string>
#include <vector>

#include "core/handling.h"
#include "core/name.h"
#include "ops/facts.h"
#include "torch_private/tensors.h"

namespace halfwatch::detail {

struct Formula;
class OpModel;

using Arguments = c10::ArrayRef<c10::IValue>;
using Shape = c10::SmallVector<int64_t, 4>;

struct Parameter {
  std::string name;
  bool read = true;
  bool written = false;
  bool number = false;
  bool dtype = false;

  // From its model, for the fast path.
  Handling handling{};           // for the op's usual arguments
  int64_t scanned_up_to = 0;     // an outside tensor of so many elements is scanned at first use
  bool scanned_if_wide = false;  // and so is any that has fp32's range
};

/// One overload of an op. Those from classify() are never destroyed.
struct Op {
  std::string name;  // "aten::pow"
  uint64_t facts = 0;
  std::vector<Parameter> parameters{};
  size_t returns = 0;
  std::optional<c10::OperatorHandle> handle{};  // absent for Watch::record and compiled kernels
  const Op* in_training = nullptr;   // of an op that keeps averages: the same, with those written
  size_t training_flag = 0;          // the argument that chooses it
  const Formula* formula = nullptr;  // of a fused kernel's output, which has no handle
  const OpModel* model = nullptr;

  /// Gives it a model, once it has its parameters and any formula. By default, that of its name.
  void finish();

  [[nodiscard]] bool is(uint64_t any_of) const { return (facts & any_of) != 0; }
  /// Whether to run it again would have no effect but its result.
  [[nodiscard]] bool repeatable(Arguments args) const;
  /// Whether a zero or a subnormal in its output is exact, if no operand is wider.
  [[nodiscard]] bool keeps_small_values(Arguments args) const;
  /// Whether its model may doubt what it does inside in fp16, as LibTorch is set now.
  [[nodiscard]] bool hides_in_fp16() const;
  /// Whether that literal among its arguments can make a mask of its output.
  [[nodiscard]] bool may_make_mask(double literal) const;
  /// Of an in-place scatter: the argument that it copies into `self`.
  [[nodiscard]] std::optional<size_t> scattered(Arguments args) const;
  /// Whether it is a copy that may still be on its way when the op returns.
  [[nodiscard]] bool copies_later(Arguments args) const {
    return is(kCasts) && argument(args, "non_blocking") == c10::IValue(true);
  }
  [[nodiscard]] bool seeds_gradient(int64_t elements) const {
    return is(kSeedsGradient) && elements == 1;
  }
  /// Whether a mask in that operand can still be one in the output.
  [[nodiscard]] bool passes_mask(size_t position) const {
    return position >= parameters.size() ||
           !parameters[position].handling.any(Handling::mixes_mask);
  }
  /// Whether statistics in mid range are all that there is to know of it.
  [[nodiscard]] bool plain_if_late() const {
    return !is(kAllocates | kCustom | kCollective | kSoftmax | kHidesInFp16 | kHidesExtremes);
  }
  /// Whether it may write its first argument although its schema does not say so, or change its
  /// shape or storage.
  [[nodiscard]] bool changes_first_argument() const {
    return is(kCollective) || (is(kMetadata) && !is(kAllocates));
  }
  /// As rsqrt does, whose result a norm multiplies by.
  [[nodiscard]] bool inverts() const { return is(kPole) && !is(kDivides); }
  /// A clamp does, and so may `where(x > 448, 448, x)`.
  [[nodiscard]] bool may_cut_off() const { return is(kGuards | kReplaces); }
  /// `source` wrote its first operand, or is null.
  [[nodiscard]] bool gives_probabilities(const Op* source) const {
    return is(kProbabilities) || (is(kExponential) && source != nullptr && source->is(kLogarithms));
  }
  /// Whether, away from a pole, it moves furthest when all of each operand moves up or down.
  [[nodiscard]] bool is_monotone(Arguments args) const {
    return is(kPointwise) ? is(kAdds | kProduct | kCopies) : keeps_small_values(args);
  }
  [[nodiscard]] bool maps_elements() const { return is(kPointwise); }
  [[nodiscard]] bool uses_blas() const { return is(kMixes) && !is(kConvolves | kBackward); }
  /// Whether that output is only there for the backward pass.
  [[nodiscard]] bool is_auxiliary(size_t ordinal) const {
    // Attention that fills an argument returns only its logsumexp, which is then numbered first.
    return is(kAuxiliary) && ordinal != (is(kPadsStatistics) && is(kMutates) ? 1 : 0);
  }
  /// What the op does with these arguments.
  [[nodiscard]] const Op& as_called(c10::ArrayRef<c10::IValue> args) const {
    return in_training != nullptr && args[training_flag].toBool() ? *in_training : *this;
  }
  /// The place of the parameter with that name.
  [[nodiscard]] std::optional<size_t> find(std::string_view parameter) const;
  /// None if there is no such parameter, or no arguments.
  [[nodiscard]] const c10::IValue& argument(Arguments args, std::string_view parameter) const;
  /// "pow"
  [[nodiscard]] std::string_view short_name() const { return without_namespace(name); }
};

/// The part of a storage that a tensor views, as far as its records need to know.
struct Extent {
  at::ScalarType dtype = at::ScalarType::Undefined;
  bool whole = false;  // it covers its storage
  int64_t offset = 0;
  int64_t numel = 0;
};

/// A tensor that an op reads or writes, without its elements.
struct Operand : Extent {
  [[nodiscard]] bool floating() const { return !c10::isIntegralType(dtype, /*includeBool=*/true); }
  [[nodiscard]] int64_t rank() const { return std::ssize(shape); }

  Shape shape{};
  Shape strides{};
  uint32_t position = 0;  // of the argument, or among the op's outputs
  uint32_t item = 0;      // in the argument, if that is a list
};

/// Whether the input has a part in the output, as it has not if they are of other list items.
inline bool feeds(const Op& op, Arguments args, const Operand& input, const Operand& output) {
  return !op.is(kForeach) || input.item == output.position || !args[input.position].isList();
}

inline bool is_wrapped_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

/// Of an argument that is a real number, wrapped in a tensor or not.
std::optional<double> number_in(const c10::IValue& argument);

const Op& classify(const c10::OperatorHandle& handle);

/// Of an op in a graph. One that only TorchScript has gets no handle.
Op describe(const c10::FunctionSchema& schema);

/// A stand-in for a name given to Watch::record. Past a fixed number, names share one stand-in.
const Op& recorded_op(std::string_view name);

/// Whether LibTorch has an op of this name, in any overload.
bool op_exists(const std::string& name);

/// Of a list or a tuple. Out of line, since few ops have one.
void for_each_tensor_in(const c10::IValue& container,
                        c10::function_ref<void(const at::Tensor&)> fn);

template <class Fn>
[[gnu::always_inline]] inline void for_each_tensor(const c10::IValue& value, const Fn& fn) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) fn(value.toTensor());
  } else if (value.isList() || value.isTuple()) {
    for_each_tensor_in(value, fn);
  }
}

/// Calls `fn(tensor, position)` on the tensors whose elements the op reads.
template <class Fn>
void for_each_input(const Op& op, Arguments args, const Fn& fn) {
  for (size_t i = 0; i < args.size(); ++i) {
    if (!(args[i].isTensor() || args[i].isList() || args[i].isTuple()) || !op.parameters[i].read)
      continue;
    for_each_tensor(args[i], [&](const at::Tensor& tensor) { fn(tensor, i); });
  }
}

/// Calls `fn(tensor)` on the tensors that the op writes into.
template <class Fn>
void for_each_mutated(const Op& op, Arguments args, const Fn& fn) {
  for (size_t i = 0; op.is(kMutates) && i < args.size(); ++i) {
    if (op.parameters[i].written) for_each_tensor(args[i], fn);
  }
}

/// Calls `fn(tensor, ordinal)` on what the op returned, then on what else it wrote into.
template <class Fn>
void for_each_output(const Op& op, Arguments args, Arguments results, const Fn& fn) {
  size_t ordinal = 0;
  for (const c10::IValue& result : results) {
    for_each_tensor(result, [&](const at::Tensor& tensor) { fn(tensor, ordinal++); });
  }
  for_each_mutated(op, args, [&](const at::Tensor& tensor) {
    bool returned = false;
    for (const c10::IValue& result : results) {
      for_each_tensor(result, [&](const at::Tensor& other) { returned |= other.is_same(tensor); });
    }
    if (!returned) fn(tensor, ordinal++);
  });
}

/// Null for a tensor without a storage.
inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

/// If not, no table here has an entry for it, as with every new output. False for null.
[[gnu::always_inline]] inline bool weakly_held(c10::StorageImpl* storage) {
  using Strong = c10::intrusive_ptr<c10::StorageImpl>;
  Strong borrowed(storage, c10::raw::DontIncreaseRefcount{});
  const bool held = borrowed.weak_use_count() > 1;  // all strong references count as one
  borrowed.release();
  return held;
}

/// Whether an output is only a view of an argument, with nothing computed.
inline bool is_view(const Op& op, Arguments args, const at::Tensor& output) {
  if (op.is(kMutates)) return false;
  const c10::StorageImpl* storage = storage_of(output);
  bool shared = false;
  for (const c10::IValue& arg : args) {
    for_each_tensor(arg, [&](const at::Tensor& input) {
      shared |= storage != nullptr ? storage_of(input) == storage : input.is_same(output);
    });
  }
  return shared;
}

}  // namespace halfwatch::detail
