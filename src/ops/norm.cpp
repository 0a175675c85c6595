// Norms, and other kernels of which it is known only that they compute in fp32.

#include <c10/util/accumulate.h>

#include "core/thresholds.h"
#include "ops/table.h"

namespace halfwatch::detail {
namespace {

class Norm final : public Kernel {
 public:
  Norm() : Kernel(0) {}

  [[nodiscard]] Range output(const OpCall& call) const override {
    Range result = Kernel::output(call);
    if (call.errs_only_in(0) && call.output.position == 0)
      result.error = call.op.find("normalized_shape") ? error_by_rows(call)
                                                      : call.range(0).error * largest_gain(call);
    return result;
  }

  /// If the sum of squares overflows, a row comes out as the bias alone. If it is flushed, and no
  /// epsilon stands in for it, that shows as Inf or NaN.
  [[nodiscard]] Inner inner(const OpCall& call) const override {
    const bool safe = call.output.dtype == at::kDouble || call.inputs.empty() ||
                      call.inputs[0]->dtype == at::kHalf ||
                      as_data(call.at(0)).peak() <= kSquaresOverflow;
    return safe ? Inner::fits : Inner::may_overflow;
  }

  [[nodiscard]] Handling handling(const Op& op, Arguments /*args*/,
                                  size_t position) const override {
    const bool divides = op.parameters[position].name == "running_var";
    return {Handling::mixes_mask | (divides ? 0U : Handling::shows)};
  }

  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    const c10::IValue& normalized = call.argument("normalized_shape");
    if (uses_batch(call)) return by_whole_channel(call);
    if (call.output.position > 0 || call.op.find("HxW")) return std::nullopt;
    if (normalized.isNone()) return by_leading_dims(call, 1);
    return by_leading_dims(call, call.output.rank() - std::ssize(normalized.toListRef()));
  }

  [[nodiscard]] Split split_further(const OpCall& call, Split coarse) const override {
    if (call.op.find("normalized_shape") || coarse.output.shared || uses_batch(call)) return coarse;
    return by_channel(call).value_or(std::move(coarse));
  }

 private:
  /// A row is stretched by no more than one over the root of the epsilon. So loose a bound would
  /// cost later ops more than a replay does now, unless the error is far below any that matters.
  static double error_by_rows(const OpCall& call) {
    const std::vector<int64_t> row = call.argument("normalized_shape").toIntVector();
    const double epsilon = number_in(call.argument("eps")).value_or(0);
    const double error = call.range(0).error * std::sqrt(c10::multiply_integers(row) / epsilon);
    const double floor = error_floor(limits(Format::fp32));
    return error <= floor ? error * call.named("weight", 1).peak() : HUGE_VAL;
  }

  /// By running averages, each channel is only scaled and shifted. Infinite for other norms.
  static double largest_gain(const OpCall& call) {
    const auto tensor = [&](std::string_view name) {
      const auto* input = std::ranges::find(call.inputs, call.op.find(name), &Operand::position);
      return input == call.inputs.end() ? nullptr : *input;
    };
    const Operand* const variance = tensor("running_var");
    const Operand* const weight = tensor("weight");
    if (variance == nullptr || uses_batch(call) || call.op.find("use_input_stats")) return HUGE_VAL;
    const at::Tensor variances = call.elements(*variance);
    const at::Tensor weights = weight != nullptr ? call.elements(*weight) : variances;
    if (!variances.defined() || !weights.defined()) return HUGE_VAL;
    const at::Tensor gains = variances.to(at::kDouble).add(call.named("eps", 0).low).rsqrt_();
    if (weight != nullptr) gains.mul_(weights.flatten()).abs_();
    return gains.nan_to_num_(HUGE_VAL, HUGE_VAL).max().item<double>();
  }

  static bool uses_batch(const OpCall& call) {
    return call.argument("training") == c10::IValue(true);
  }
};

/// Its operands are the gradient, the input, the rows' means and reciprocal deviations, and the
/// weight and bias. The gradients of those two are sums over all rows.
class LayerNormBackward final : public Kernel {
 public:
  using Kernel::Kernel;

  [[nodiscard]] Range output(const OpCall& call) const override {
    Range result = Kernel::output(call);
    if (!call.errs_only_in(0) || !call.by_autograd || call.output.position == 0) return result;
    const Range gradient = call.range(0);
    const auto width = static_cast<double>(call.output.numel);
    const double terms = std::min(static_cast<double>(call.inputs[0]->numel) / width, gradient.off);
    // No normalized value is larger than the root of its row's length, but for rounding.
    result.error = gradient.error * terms * 2 * std::sqrt(width);
    return result;
  }

  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    if (call.output.position > 0 || call.inputs.size() < 4 ||
        call.output.shape != call.inputs[0]->shape)
      return std::nullopt;
    const int64_t leading = call.output.rank() - std::ssize(call.args[2].toListRef());
    std::optional<Split> split = by_leading_dims(call, leading);
    for (size_t i = 1; split && i < 4; ++i) {
      const Operand& input = *call.inputs[i];
      if (input.rank() != call.output.rank()) return std::nullopt;
      split->inputs[i] = {axes_of(input, 0, leading), axes_of(input, leading, input.rank())};
    }
    return split;
  }
};

}  // namespace

void add_norm_family(OpTable& table) {
  table.add(
      "layer_norm native_layer_norm rms_norm _fused_rms_norm group_norm native_group_norm "
      "instance_norm batch_norm",
      kNormalizes | kHidesExtremes, Norm());
  table.add(
      "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
      "_batch_norm_impl_index cudnn_batch_norm",
      kAuxiliary | kHidesExtremes, Norm());
  table.add("native_layer_norm native_group_norm _fused_rms_norm", kAuxiliary);
  table.add("batch_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm instance_norm",
            kKeepsAverages);

  table.add("native_layer_norm_backward", 0, LayerNormBackward(Handling::of_gradient));
  table.add(
      "cudnn_batch_norm_backward _fused_rms_norm_backward nll_loss_backward nll_loss2d_backward "
      "mse_loss_backward unfold_backward",
      0, Kernel(Handling::of_gradient));
  table.add("leaky_relu_backward elu_backward hardswish_backward hardsigmoid_backward", kPointwise,
            Kernel(Handling::absorbs | Handling::takes_mask));
  table.add(
      "upsample_linear1d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa "
      "_upsample_bicubic2d_aa avg_pool3d col2im _fused_adam _fused_adamw _fused_sgd",
      0, Kernel(0));
}

}  // namespace halfwatch::detail
