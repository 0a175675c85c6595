#pragma once

// The search behind repair, for the Python binding and the command. It may change in any release.

#include <halfwatch/detail/program.h>
#include <halfwatch/detail/verify.h>

#include <memory>
#include <string>

namespace halfwatch::detail {

struct HALFWATCH_API Repair {
  /// Throws Error for bad options, or if the fp32 program cannot be run. If there is no repair,
  /// the plan says why. With `unfused`, it is for a runtime that makes attention and norms of plain
  /// ops, as ONNX does.
  Repair(const Program& program, at::ScalarType dtype, RepairOptions options, bool unfused);

  /// Holds a written program to the fp32 one on the given inputs, and records the outcome in the
  /// plan. `what` names it.
  void verify(const Runner& written, std::string_view what);
  /// Throws Error unless the plan is verified.
  void check() const;

  Plan plan;
  Conversion conversion;

 private:
  friend class Narrowing;

  RepairOptions options_;
  std::vector<Tensors> truth_;  // of the given inputs
  bool returns_mask_ = false;
};

class HALFWATCH_API ScriptRepair {
 public:
  using Inputs = std::vector<std::vector<c10::IValue>>;

  ScriptRepair(const torch::jit::Module& model, const std::string& method, const Inputs& inputs,
               at::ScalarType dtype, const RepairOptions& options, bool unfused);

  /// The repaired model, in the state of the original. Only if there is a verified plan.
  [[nodiscard]] torch::jit::Module write() const;
  /// Calls the method of a repaired model on the narrowed inputs.
  [[nodiscard]] Runner runner(const torch::jit::Module& written) const;

 private:
  struct Source;
  std::shared_ptr<const Source> source_;

 public:
  Repair search;
};

}  // namespace halfwatch::detail
