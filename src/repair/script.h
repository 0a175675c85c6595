#pragma once

// repair for TorchScript.

#include <memory>
#include <string>

#include "repair/repair.h"

namespace halfwatch::detail {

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
