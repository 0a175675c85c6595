#include "remedy/unfused.h"

#include <algorithm>

#include "core/summary.h"
#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

double longest_row(const c10::IValue& value) {
  const at::Tensor& tensor = value.toTensor();
  return tensor.numel() == 0 ? 0 : peak(stats(tensor.to(at::kFloat).norm(2, -1)));
}

}  // namespace

double peak_inside(const Op& op, Arguments args, const at::Tensor& result) {
  if (args.empty() || !args[0].isTensor() || !is_plain(args[0].toTensor()) ||
      !args[0].toTensor().is_floating_point() || result.numel() == 0) {
    return 0;
  }
  const at::Tensor& first = args[0].toTensor();
  const double summed = static_cast<double>(first.numel()) / static_cast<double>(result.numel());
  if (op.is(kAttention) && args[1].isTensor()) return longest_row(args[0]) * longest_row(args[1]);
  if (op.name == "aten::mean") return peak(stats(result)) * summed;
  if (op.name == "aten::batch_norm") return 0;
  // ONNX has ops for these, whose sums are in fp32.
  if (op.name.ends_with("layer_norm")) return std::pow(peak(stats(first)), 2);
  if (op.is(kNormalizes)) return std::pow(longest_row(args[0]), 2);
  if (!op.is(kReduces) || !op.is(kHidesExtremes) || op.is(kHidesInFp16)) return 0;
  const double largest = peak(stats(result));
  if (op.name.ends_with("norm")) return largest * largest;
  return summed * (op.name.starts_with("aten::std") ? largest * largest : largest);
}

}  // namespace halfwatch::detail
