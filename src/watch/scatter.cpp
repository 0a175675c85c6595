#include "watch/scatter.h"

#include <ATen/ops/zeros_like.h>

#include "scan/tensor.h"
#include "shadow/replay.h"
#include "torch_private/no_hook.h"
#include "trace/keep.h"

namespace halfwatch::detail {
namespace {

/// The elements that were overwritten are gone, but they have no part in the output: zeros can
/// stand for them.
bool restore_self(Step& step, Scanner& scanner, int64_t most_bytes) {
  const NoHookGuard no_hook;
  const at::Tensor after = intact(step, step.outputs[0]);
  if (!after.defined() || std::cmp_greater(after.nbytes(), most_bytes)) return false;
  try {
    const at::Tensor before = after.clone();
    std::ignore = step.model().run(
        *step.op, arguments_with(step, [&](const Value* input, const at::Tensor&, size_t position) {
          const at::Tensor tensor = position == 0      ? before
                                    : input != nullptr ? intact(step, *input)
                                                       : at::Tensor();
          if (!tensor.defined()) throw Error("an operand is lost");
          return position == step.scattered ? at::zeros_like(tensor) : tensor;
        }));
    const Stats stats = scanner.scan(after);
    step.inputs[0].ticket.stats = scanner.scan(before);
    step.inputs[0].saved = before;
    step.outputs[0].ticket.stats = stats;
    return true;
  } catch (const std::exception&) {  // also where the device has failed, or has no room
    return false;
  }
}

}  // namespace

std::optional<size_t> scattered_argument(const Op& op, Arguments args) {
  constexpr int64_t kMuchLarger = 4;
  const size_t place = op.scattered(args).value_or(0);
  if (place == 0) return std::nullopt;
  const at::Tensor& self = args[0].toTensor();
  const at::Tensor& source = args[place].toTensor();
  const bool fits = source.defined() && is_plain(self) && is_plain(source) &&
                    self.is_floating_point() && format_of(self.scalar_type()) &&
                    source.scalar_type() == self.scalar_type() && source.device() == self.device();
  // One number may fill any share of `self`.
  return fits && source.numel() > 1 && self.numel() >= kMuchLarger * source.numel() &&
                 storage_of(source) != storage_of(self)
             ? std::optional(place)
             : std::nullopt;
}

void resolve_scatter(Step& step, Scanner& scanner, int64_t most_bytes) {
  Value& output = step.outputs[0];
  if (!output.ticket.stats) return;
  const Value& source = step.inputs.back();
  const bool sound = !has_non_finite(output) && !source.storage->lineage.mask &&
                     source.storage->unwritten <= 0 &&
                     std::ranges::none_of(
                         step.inputs, [](const Value& input) { return input.storage->tainted(); });
  if (!sound && restore_self(step, scanner, most_bytes)) return;
  static_cast<Extent&>(output) = {.dtype = output.dtype, .offset = -1, .numel = source.numel};
  output.shape = source.shape;
  output.strides.assign(output.shape.size(), 0);
  output.lost = true;
  // What `self` holds elsewhere is not read, and stays what it was.
  step.inputs.erase(step.inputs.begin());
  step.opaque = true;
}

}  // namespace halfwatch::detail
