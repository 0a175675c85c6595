#pragma once

#include "naming/call.h"
#include "watch/collectives.h"
#include "watch/pipeline.h"

namespace halfwatch::detail {

/// From a call's tensors to a step's values, and their scans.
class Intake {
 public:
  explicit Intake(Pipeline& watch) : watch_(watch) {}

  void read_inputs(Step& step);
  void read_outputs(Step& step, const Call& call);
  void scan_outputs(Step& step);
  /// A step is analyzed on another stream than its own, so not before the GPU has run it.
  void mark_done(Step& step);
  /// torch.tensor() has filled memory from empty(), which makes it an input like any other.
  void adopt(const c10::IValue& filled);
  /// The tensor has been given memory, as one that is loaded or unpickled is.
  void loaded(const at::Tensor& tensor);

  Collectives collectives;

 private:
  void add_output(Step& step, const at::Tensor& tensor, size_t ordinal);

  Pipeline& watch_;
};

/// An outside tensor is scanned early only if the op is about to overwrite it, could hide its Inf,
/// or is likely to need its range for a bound, as it is if that is small or in fp8.
inline bool needs_first_scan(const Op& op, size_t position, const at::Tensor& input,
                             const Storage* storage) {
  if (storage != nullptr &&
      (storage->filled || storage->first_scan == std::pair(input.storage_offset(), input.numel())))
    return false;
  const Parameter& parameter = op.parameters[position];
  return parameter.written || input.numel() <= parameter.scanned_up_to ||
         (parameter.scanned_if_wide && input.scalar_type() != at::kHalf);
}

std::optional<at::ScalarType> autocast_dtype();
Fp16Sums fp16_sums_of(const Op& op, at::ScalarType output, c10::Device device);

}  // namespace halfwatch::detail
