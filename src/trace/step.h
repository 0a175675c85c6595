#pragma once

// What the watch keeps about an op until it is judged, and for as long as it may be run again.

#include <c10/util/SmallVector.h>

#include <memory>
#include <optional>
#include <ranges>

#include "core/diagnosis.h"
#include "naming/call_stack.h"
#include "naming/frame.h"
#include "ops/model.h"
#include "scan/backend.h"
#include "scan/scanner.h"
#include "trace/budget.h"
#include "trace/storage.h"

namespace halfwatch::detail {

using Scalars = c10::SmallVector<double, 4>;

/// A tensor that an op read or wrote. Only floating-point ones are scanned.
struct Value : Operand {
  Value(at::Tensor readable, std::shared_ptr<Storage> storage, size_t position, size_t item = 0);

  /// Statistics of it, or of a finite storage that it is part of, without a scan.
  [[nodiscard]] const Stats* known() const {
    return ticket.stats ? &*ticket.stats : storage->known(*this);
  }

  at::Tensor tensor;  // undefined in a kept step
  at::Tensor saved;   // a copy from before it was overwritten, with a layout of its own
  std::shared_ptr<Storage> storage;
  Ticket ticket;
  c10::Device device;
  bool owned;             // its memory is valid for as long as its storage lives
  bool arriving = false;  // it is on the host, and a GPU may not have sent it yet

  // In a kept step.
  bool lost = false;
  uint32_t version = 0;  // catches writes from threads that are not watched
  c10::VariableVersion counter{c10::VariableVersion::DISABLED};
  c10::Storage held;
  const void* address = nullptr;     // of the storage's memory
  int64_t missed_by_writes_to = -1;  // the serial of the last write to another part of the storage

  Lineage lineage;       // of an output
  bool garbage = false;  // it may hold unwritten memory, which was only moved
  bool output = false;
  bool mask = false;  // it holds a mask, or for an output other infinities that need no headroom
  float reach = -1;   // if not negative, replaces its largest value over its format's limit
};

struct Step {
  explicit Step(const Op& op) : op(&op) {}
  explicit Step(const Call& call) : op(&call.op), frame(&call.frame), args(call.args) {}

  auto float_inputs() { return inputs | std::views::filter(&Value::floating); }
  [[nodiscard]] auto float_inputs() const { return inputs | std::views::filter(&Value::floating); }
  auto float_outputs() { return outputs | std::views::filter(&Value::floating); }
  [[nodiscard]] auto float_outputs() const {
    return outputs | std::views::filter(&Value::floating);
  }
  /// The op's numeric arguments: numbers, and tensors that stand for numbers.
  [[nodiscard]] Scalars scalars() const;
  [[nodiscard]] bool feeds(const Value& input, const Value& output) const {
    return detail::feeds(*op, args, input, output);
  }
  [[nodiscard]] const OpModel& model() const { return recorded ? identity_model() : *op->model; }
  [[nodiscard]] Handling handling(const Value& input) const;
  /// Whether it could be run again, given its tensors.
  [[nodiscard]] bool replayable() const;

  /// Null for a step that no frame saw.
  const CallStackPtr& call_stack() const {
    if (!stack && frame != nullptr) stack = take_call_stack(*frame);
    return stack;
  }

  /// What a step owns once it outlives its call.
  struct Kept {
    // Its inputs are undefined tensors here, and any others have only their shapes and dtypes.
    c10::SmallVector<c10::IValue, 4> args;
    Scalars scalars;
    Budget* budget = nullptr;  // null once it has let go
    c10::SmallVector<Budget::Charge, 3> charges;
  };

  const Op* op;
  int64_t serial = 0;  // orders reads and writes
  int64_t index = 0;   // 0 for an op that has no number, such as a comparison
  int64_t training_step = 0;
  std::shared_ptr<const Optimizer> optimizer;  // whose state or weights it updates
  NamePtr scope;
  NamePtr caller;                // of a compiled kernel: the scope from which its model was called
  const Frame* frame = nullptr;  // only while the op's own call lasts
  mutable CallStackPtr stack;    // taken when it is first asked for

  Arguments args;
  Arguments results;  // for analyses, while the op's own call lasts
  std::shared_ptr<Kept> kept;
  std::optional<at::ScalarType> autocast;

  c10::SmallVector<Value, 3> inputs;
  c10::SmallVector<Value, 1> outputs;
  Ticket done;  // for a GPU's op that no scan follows: only after it can its tensors be read
  // What its verdict is likely to ask of each row (verdict/observed.h).
  Ticket row_peaks;
  Ticket row_zeros;
  std::optional<size_t> scattered;  // the argument whose scan stands for the output's (scatter.h)
  Fp16Sums fp16_sums;
  bool waiting = false;  // in the backlog
  bool opaque = false;   // a tensor of its is complex, sparse or otherwise not plain
  bool reads_out =
      false;  // it returns a number to the program, as item() does, or an empty selection
  bool backward = false;        // autograd called it
  bool differentiated = false;  // autograd has recorded it
  bool seen_inside = false;     // a custom op whose own ops were watched
  bool recorded = false;        // no op: its one output was handed to the watch
  bool released = false;        // no op: a compiled model is done with its one input
  bool collective = false;
  bool allocates = false;  // its output is memory that it has not written
  bool excluded = false;
  /// It is a compiled kernel's. Tensors that are concatenated share one storage there, so to use
  /// one part says nothing of the others, until the storage is released.
  bool compiled = false;
};

using StepPtr = std::shared_ptr<Step>;

/// Of an output. All zero for one that was not scanned.
inline Stats stats_of(const Value& output) { return output.ticket.stats.value_or(Stats()); }

/// The step as its op's model sees it, by its shapes.
class StepCall : public OpCall {
 public:
  StepCall(const Step& step, const Value& output) : OpCall(*step.op, step.args, output) {
    for (const Value& input : step.inputs) inputs.push_back(&input);
    by_autograd = step.backward;
    narrow_attention = step.fp16_sums.attention;
  }
};

inline bool on_gpu(const Value& value) { return value.device.type() == backend::kType; }

inline bool has_non_finite(const Value& output) {
  return output.ticket.stats && non_finite(*output.ticket.stats) > 0;
}

/// A tensor with no memory.
at::Tensor shape_only(const at::Tensor& tensor);

/// The argument, with `make(tensor, item)` in place of each tensor in it. Wrapped numbers stay.
c10::IValue with_tensors(const c10::IValue& argument,
                         c10::function_ref<at::Tensor(const at::Tensor&, size_t)> make);

/// The op's arguments, with `make(input, argument, position)` in place of each tensor. `input` is
/// null for one whose elements the op does not read. Wrapped numbers stay.
std::vector<c10::IValue> arguments_with(
    const Step& step, c10::function_ref<at::Tensor(const Value*, const at::Tensor&, size_t)> make);

Scalars scalars_of(const Op& op, Arguments args);

/// Whether a literal of the op can make a mask.
bool has_huge_literal(const Op& op, const Scalars& scalars);

/// Records the write of a step's output, once the step has been judged.
void end_write(const Step& step, const Value& output);

}  // namespace halfwatch::detail
