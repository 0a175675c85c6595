#pragma once

// An op that waits for its statistics, in the least that its Step can be made from. Most turn out
// to suit the fast path, and never need one.

#include <array>

#include "trace/step.h"

namespace halfwatch::detail {

struct Sketch {
  static constexpr int64_t kMostDimensions = 4;

  /// As a kept Value, of plain memory that is LibTorch's own.
  struct Operand : Extent {
    Operand(const at::Tensor& tensor, std::shared_ptr<Storage> storage, size_t position);

    [[nodiscard]] at::IntArrayRef sizes() const { return {shape.data(), rank}; }

    std::shared_ptr<Storage> storage;
    c10::Storage held;
    const void* address;
    c10::VariableVersion counter;
    uint32_t version;
    uint16_t position;
    uint16_t rank;
    std::array<int64_t, kMostDimensions> shape;
    std::array<int64_t, kMostDimensions> strides;
  };

  explicit Sketch(const Op& op) : op(&op) {}

  [[nodiscard]] c10::ArrayRef<Operand> inputs() const { return {operands.begin(), &output()}; }
  [[nodiscard]] const Operand& output() const { return operands.back(); }

  const Op* op;
  int64_t serial = 0;
  int64_t index = 0;
  int64_t training_step = 0;
  NamePtr scope;
  CallStackPtr stack;
  bool backward = false;
  bool differentiated = false;
  Fp16Sums fp16_sums;
  Ticket ticket;
  // For its output alone. An input is an earlier output, or was alive when the oldest op ran.
  std::optional<Budget::Charge> charge;
  c10::SmallVector<c10::IValue, 4> args;  // its inputs are undefined tensors here
  c10::SmallVector<Operand, 4> operands;
};

/// A kept step that holds its output. Call it before any of the sketch's tensors is written.
StepPtr step_from(Sketch&& sketch, Budget& budget);

}  // namespace halfwatch::detail
