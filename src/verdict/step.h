#pragma once

// What the watch keeps about an op until it is judged, and about each storage while it lives.

#include <c10/util/SmallVector.h>

#include <memory>
#include <optional>

#include "hook/frame.h"
#include "hook/hook.h"
#include "hook/module_index.h"
#include "hook/op.h"
#include "scan/scanner.h"

namespace halfwatch::detail {

struct Origin;
struct Taint;

/// The op that took a tensor's values down from a wider dtype, if any did.
struct Narrowed {
  const Op* by = nullptr;
  int64_t index = 0;
};

struct Storage {
  explicit Storage(WeakStorage weak) : weak(std::move(weak)) {}

  void keep(const std::optional<Stats>& of_view, at::ScalarType type, int64_t offset, bool whole) {
    stats = of_view;
    dtype = type;
    stats_offset = offset;
    stats_whole = whole;
  }

  WeakStorage weak;  // also keeps the address from being used again

  // Kept up to date as ops run.
  int64_t last_write = -1;  // a Step::serial
  int64_t last_use = -1;
  bool filled = false;  // a watched op wrote all of it, or it came from `empty`
  std::pair<int64_t, int64_t> first_scan{-1, -1};  // the offset and size of the view scanned

  // Kept up to date as ops are judged, which on a GPU is later.
  const Op* writer = nullptr;
  int64_t writer_index = 0;
  Narrowed narrowed;
  std::optional<Stats> stats;  // of the view written or scanned last
  int64_t stats_offset = 0;
  at::ScalarType dtype = at::ScalarType::Undefined;
  bool stats_whole = false;
  bool unwritten = false;  // some of it is as `empty` left it
  bool excluded = false;   // its writer was not scanned
  bool received = false;   // its writer was a collective
  std::shared_ptr<Taint> taint;
  std::shared_ptr<Origin> flush;  // the op that flushed its zeros, should they meet a pole
};

/// Works out who narrowed an op's output: that op, or whoever narrowed an operand.
class Narrowing {
 public:
  Narrowing(const Op& op, int64_t index, at::ScalarType output)
      : own_{&op, index}, output_(output) {}

  void add(at::ScalarType operand, int64_t rank, const Storage* storage) {
    if (operand != output_) {
      if (rank > 0 && c10::elementSize(operand) > c10::elementSize(output_)) found_ = own_;
    } else if (found_.by == nullptr && storage != nullptr) {
      found_ = storage->narrowed;
    }
  }
  [[nodiscard]] Narrowed result() const { return found_; }

 private:
  Narrowed own_;
  at::ScalarType output_;
  Narrowed found_;
};

using Shape = c10::SmallVector<int64_t, 4>;

/// A floating-point tensor that an op read or wrote.
struct Value {
  Value(at::Tensor readable, std::shared_ptr<Storage> storage, size_t position);

  at::Tensor tensor;  // undefined once the byte budget has let it go
  Shape strides;      // set then, to read it again if its storage is still alive
  at::Tensor saved;   // a copy from before the op overwrote it, if the op reads a suspect
  std::shared_ptr<Storage> storage;
  Ticket ticket;
  Shape shape;
  int64_t numel;
  int64_t offset;
  std::optional<uint32_t> version;  // set while it waits, to catch writes from unwatched threads
  uint32_t position;                // of the argument, or among the op's outputs
  at::ScalarType dtype;
  bool whole;  // it covers its storage
  bool output = false;
  float reach = -1;  // if not negative, replaces its largest value over its format's limit
};

struct Step {
  explicit Step(const Op& op) : op(&op) {}
  explicit Step(const Call& call) : op(&call.op), frame(&call.frame), args(call.args) {}

  const Op* op;
  int64_t serial = 0;  // orders reads and writes
  int64_t index = 0;
  NamePtr scope;
  const Frame* frame = nullptr;  // only while the op's own call lasts
  std::string source;            // set in its place for a step that has to wait

  Arguments args;
  Arguments results;                      // for analyses, while the op's own call lasts
  std::vector<c10::IValue> kept_args;     // what `args` points to once the call is over
  bool args_whole = true;                 // no tensor has been let go
  std::vector<c10::IValue> before_write;  // the arguments with copies of the mutated, for captures
  std::optional<at::ScalarType> autocast;

  c10::SmallVector<Value, 3> inputs;
  c10::SmallVector<Value, 1> outputs;
  bool makes_integers = false;
  bool makes_booleans = false;
  bool widened = false;
  at::Tensor planned;        // the plan's fp32 result, while the byte budget lets it stay
  bool seen_inside = false;  // a custom op whose own ops were watched
  bool recorded = false;     // no op: its one output was handed to the watch
  bool excluded = false;
  int64_t bytes_held = 0;
};

/// The value's tensor, whatever it holds now; undefined if its memory has been freed.
at::Tensor recover(const Value& value);

/// The value's tensor, if it is still there with the elements that the op saw; else undefined.
at::Tensor intact(const Step& step, const Value& value);

/// The op's numeric arguments: numbers, and tensors that stand for numbers.
c10::SmallVector<double, 4> scalars_of(const Op& op, Arguments args);

inline bool is_wrapped_number(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

}  // namespace halfwatch::detail
