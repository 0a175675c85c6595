#pragma once

// The search behind repair, for a program of any kind.

#include <halfwatch/repair.h>

#include "repair/graph.h"

namespace halfwatch::detail {

struct HALFWATCH_API Repair {
  /// Throws Error for bad options, or if the fp32 program cannot be run. If there is no repair,
  /// the plan says why. With `unfused`, it is for a runtime that makes attention and norms of plain
  /// ops, as ONNX does.
  Repair(const Program& program, at::ScalarType dtype, RepairOptions options, bool unfused);

  /// Holds a written program to the fp32 one, and records the outcome in the plan. `what` names it.
  void verify(const Runner& written, std::string_view what);
  /// Throws Error unless the plan is verified.
  void check() const;

  Plan plan;
  Layout layout;

 private:
  friend class Narrowing;

  /// Of the output that is furthest off.
  [[nodiscard]] double error_of(const Tensors& outputs, size_t input) const;

  RepairOptions options_;
  std::vector<Tensors> truth_;
  bool returns_mask_ = false;
};

}  // namespace halfwatch::detail
