#pragma once

// All that the verdict knows of particular ops. docs/contributing.md shows how to add one.

#include <c10/util/SmallVector.h>

#include <functional>
#include <optional>

#include "core/format.h"
#include "core/summary.h"
#include "ops/op.h"
#include "ops/range.h"
#include "ops/split.h"

namespace halfwatch::detail {

/// One call of an op, and the output that is in question. This base knows only shapes; the
/// verdict's own knows values too, and scans an operand when it is first asked for.
class OpCall {
 public:
  OpCall(const Op& op, Arguments args, const Operand& output)
      : op(op), args(args), output(output) {}
  virtual ~OpCall() = default;

  // `input` is a place in `inputs`.
  [[nodiscard]] virtual Range range(size_t /*input*/) const { return {}; }
  /// How many of its slices along `dim` hold no magnitude of at least `least`, if that is known.
  [[nodiscard]] virtual std::optional<int64_t> rows_below(size_t /*input*/, int64_t /*dim*/,
                                                          double /*least*/) const {
    return std::nullopt;
  }
  /// On the host. Undefined if the elements are lost.
  [[nodiscard]] virtual at::Tensor elements(const Operand& /*tensor*/) const { return {}; }

  /// Of an argument: a tensor, a number, or any item of a list that has a part in the output.
  [[nodiscard]] std::optional<Range> find(size_t position) const;
  [[nodiscard]] Range at(size_t position) const { return find(position).value_or(point(0)); }
  [[nodiscard]] Range named(std::string_view parameter, double otherwise) const;
  /// None if the op has no such parameter.
  [[nodiscard]] const c10::IValue& argument(std::string_view parameter) const;
  /// Whether any input is off.
  [[nodiscard]] bool errs() const { return !errors.empty(); }
  /// Whether one is, and only that at this place in `inputs`.
  [[nodiscard]] bool errs_only_in(size_t input) const;

  const Op& op;
  Arguments args;  // tensors that are read may be undefined here
  const Operand& output;
  c10::SmallVector<const Operand*, 4> inputs;
  Stats first_output;
  bool by_autograd = false;       // so its operands are as its forward op left them
  bool narrow_attention = false;  // LibTorch was allowed to keep its scores in 16 bits
  /// As Range has them.
  struct Errors {
    double error = 0;
    double small = 0;
    double off = HUGE_VAL;
  };
  c10::SmallVector<Errors, 3> errors;  // for each input; empty if all are sound
};

/// Whether a value inside a kernel can leave its range, though the output shows no Inf or NaN.
enum class Inner : uint8_t { fits, may_flush, may_overflow };

/// Stateless. This base is the model of an opaque op, and each of its answers means "replay it".
class OpModel {
 public:
  virtual ~OpModel() = default;

  [[nodiscard]] virtual Range output(const OpCall& call) const;
  /// A verdict and no range, since only the model knows which format its kernel uses inside.
  [[nodiscard]] virtual Inner inner(const OpCall& call) const;
  /// With no `args`, for the op's usual ones.
  [[nodiscard]] virtual Handling handling(const Op& op, Arguments args, size_t position) const;
  /// Whether each element is made from a whole row, so that a small one is no more exact than the
  /// large ones beside it.
  [[nodiscard]] virtual bool mixes(const Op& op) const;
  /// Weights are cut into blocks of at most `tile` elements. Absent if the op must run whole.
  [[nodiscard]] virtual std::optional<Split> split(const OpCall& call, int64_t tile) const;
  /// A costlier way, for when the parts of `coarse` are too large.
  [[nodiscard]] virtual Split split_further(const OpCall& /*call*/, Split coarse) const {
    return coarse;
  }
  /// The op's outputs, numbered as by for_each_output, in any dtype and on any device. A kernel
  /// that has no fp64 has a reference here. Throws what the op throws, and needs a NoHookGuard.
  [[nodiscard]] virtual std::vector<at::Tensor> run(const Op& op, Arguments args) const;
  /// Of a random op, which cannot be run again: whether it has drawn what it never should.
  [[nodiscard]] virtual bool drew_the_impossible(const OpCall& /*call*/) const { return false; }
};

/// A single kernel that computes in fp32 or wider, and rounds its result once.
class Kernel : public OpModel {
 public:
  using Transfer = Range (*)(const OpCall&);

  /// `flags` are the Handling of every operand. With no `transfer`, nothing bounds an error.
  explicit Kernel(unsigned flags, Transfer transfer = nullptr)
      : flags_(flags), transfer_(transfer) {}

  [[nodiscard]] Range output(const OpCall& call) const override;
  [[nodiscard]] Inner inner(const OpCall& /*call*/) const override { return Inner::fits; }
  [[nodiscard]] Handling handling(const Op& /*op*/, Arguments /*args*/,
                                  size_t /*position*/) const override {
    return {flags_};
  }

 private:
  unsigned flags_;
  Transfer transfer_;
};

/// `start`, plus any number of `source`'s elements, at the places that the call's integers name.
Range scattered_sum(const OpCall& call, const Range& start, const Range& source);

/// Of a tensor that is handed to a watch, which stands for a copy of itself.
const OpModel& identity_model();
/// Of an op with a Formula.
const OpModel& fused_model();

/// Whether an operand's largest value is so huge or tiny that a few factors leave fp32's range.
bool is_extreme(double peak);

}  // namespace halfwatch::detail
