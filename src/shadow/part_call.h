#pragma once

#include "core/diagnosis.h"
#include "shadow/block.h"

namespace halfwatch::detail {

/// Thrown where true values cannot be had.
struct NoReplay : std::exception {
  NoReplay(Obstacle why, const Op* op) : why(why), op(op) {}
  Obstacle why;
  const Op* op;  // that cannot be run; null for one that has been forgotten
};

/// Throws NoReplay if the user has asked the program to stop. Replays call it for each tile.
void stop_if_interrupted(const Op& op);

/// Whether it is a clamp's limit.
bool is_bound(const Step& step, const Value& input);

/// Calls an op on the operands' shares of some of its parts. It needs a NoHookGuard.
struct PartCall {
  /// The output's elements in fp64. Undefined if the op throws, or gives another number of them.
  /// An operand is undefined if it is another item of a list.
  [[nodiscard]] at::Tensor operator()(const Split& split, std::span<const at::Tensor> operands,
                                      const Selection& parts) const;

  const Step& step;
  const Value& output;
  const Limits* limit;  // a number at this format's limit widens with the format
  c10::Device device = at::kCPU;
  at::ScalarType dtype = at::kDouble;
  std::function<double(double)> literal{};  // gives what to use for each number among the arguments
};

}  // namespace halfwatch::detail
