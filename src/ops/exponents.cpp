#include "ops/exponents.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

namespace halfwatch::detail {
namespace {

struct Rule {
  std::string_view text;
  std::string_view ops;  // ATen's and ONNX's. ATen's views need no rule.
};

constexpr std::array kRules{
    Rule{"A -> A*",
         "store _to_copy to type_as clone detach lift_fresh_copy dropout native_dropout "
         "_unsafe_view squeeze unsqueeze transpose t view_copy permute_copy transpose_copy "
         "t_copy expand_copy slice_copy select_copy alias_copy squeeze_copy unsqueeze_copy "
         "split_copy split_with_sizes_copy unbind_copy cat concat concatenate stack hstack "
         "vstack repeat repeat_interleave tile flip roll tril triu index index_select gather "
         "take_along_dim masked_select embedding diag_embed im2col col2im pixel_shuffle "
         "pixel_unshuffle channel_shuffle scalar_tensor reflection_pad1d reflection_pad2d "
         "reflection_pad3d replication_pad1d replication_pad2d replication_pad3d neg abs relu "
         "leaky_relu sum mean cumsum amax amin aminmax max min median topk sort max_pool1d "
         "max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices avg_pool1d "
         "avg_pool2d avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_avg_pool1d "
         "adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d upsample_nearest1d "
         "upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d upsample_linear1d "
         "upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d Identity Reshape Flatten "
         "Squeeze Unsqueeze Transpose Expand Split "
         "DepthToSpace Dropout Cast CastLike Concat Tile "
         "Slice Gather GatherElements GatherND Trilu Neg Abs Relu LeakyRelu TopK CumSum "
         "ReduceSum ReduceMean ReduceMax ReduceMin ReduceL1 MaxPool AveragePool GlobalMaxPool "
         "GlobalAveragePool com.microsoft.RelativePositionBias"},
    Rule{"A 0?* -> A", "prelu grid_sampler grid_sampler_2d PRelu GridSample Resize Upsample"},
    Rule{"_ -> A", "zeros zeros_like new_zeros empty empty_like new_empty"},
    Rule{"_ A -> A", "full full_like fill copy ConstantOfShape"},
    Rule{"_ _ A -> A", "new_full"},
    Rule{"A -> 0", "sign Sign"},
    Rule{"A ->",
         "sym_size sym_numel sym_stride sym_storage_offset argmax argmin argsort nonzero isnan "
         "isinf isfinite ArgMax ArgMin NonZero IsNaN IsInf"},
    Rule{"A A ->", "eq ne lt le gt ge Equal Less LessOrEqual Greater GreaterOrEqual"},
    Rule{"A A -> A",
         "add sub rsub maximum minimum max.other min.other clamp_min clamp_max slice_scatter "
         "select_scatter Add Sub"},
    Rule{"A* -> A", "Sum Mean Max Min com.microsoft.BiasAdd"},
    Rule{"A A? A? -> A", "clamp clip hardtanh threshold Clip"},
    Rule{"A A 0 -> A", "lerp"},
    Rule{"_ A A -> A", "where Where"},
    Rule{"A _ A? -> A",
         "masked_fill masked_scatter index_put constant_pad_nd Pad Scatter ScatterElements "
         "ScatterND"},
    Rule{"A _ _ A? -> A", "pad scatter scatter_add index_add index_copy index_fill"},
    Rule{"A B -> A+B",
         "mul multiply matmul mm bmm mv dot outer Mul MatMul com.microsoft.FusedMatMul"},
    Rule{"A B -> A-B", "div divide true_divide Div"},
    Rule{"A B A+B? -> A+B",
         "linear conv1d conv2d conv3d convolution _convolution conv_transpose1d conv_transpose2d "
         "conv_transpose3d Gemm Conv ConvTranspose com.microsoft.NhwcConv"},
    Rule{"A+B A B -> A+B", "addmm addmv baddbmm addcmul"},
    Rule{"A-B A B -> A-B", "addcdiv"},
    Rule{"A -> 2A", "square var ReduceSumSquare"},
    Rule{"2A -> A", "sqrt Sqrt"},
    Rule{"2A -> -A", "rsqrt"},
    Rule{"A -> -A", "reciprocal Reciprocal"},
    Rule{"A -> A | 2A", "std norm linalg_norm linalg_vector_norm ReduceL2"},
    Rule{"A A _ A~ -> 0 | 2A", "cosine_similarity"},
    Rule{"A -> 0 | 2A", "LpNormalization"},
    Rule{"A _ B! B? 2A~ -> B | 2A", "layer_norm native_layer_norm group_norm"},
    Rule{"A _ B! 2A~ -> B | 2A", "rms_norm _fused_rms_norm"},
    Rule{"A B! B? _ _ _ _ 2A~ -> B | 2A", "native_group_norm"},
    Rule{"A B! B? A? 2A? _ _ 2A~ -> B | 2A", "batch_norm native_batch_norm instance_norm"},
    Rule{"A B! B? A 2A _ 2A~ -> B | 2A", "_native_batch_norm_legit_no_training"},
    Rule{"A B B? A? 2A? epsilon=2A~ -> B | 2A",
         "LayerNormalization RMSNormalization SimplifiedLayerNormalization GroupNormalization "
         "InstanceNormalization BatchNormalization"},
    Rule{"A A B B? A? epsilon=2A~ -> B _ _ A | 2A", "com.microsoft.SkipLayerNormalization"},
    Rule{"A A B A? epsilon=2A~ -> B _ _ A | 2A", "com.microsoft.SkipSimplifiedLayerNormalization"},
    Rule{"_ _ A A A? B B epsilon=2A~ -> B _ A | 2A", "com.microsoft.EmbedLayerNormalization"},
    Rule{"A 0 0 A? A? epsilon=2A~ -> 0 A | 2A",
         "com.microsoft.GroupNorm com.microsoft.SkipGroupNorm"},
    // The scores go into a softmax, so they are unscaled.
    Rule{"A -A B 0? -> B | 0", "scaled_dot_product_attention"},
    Rule{"A -A B 0? -A? B? -> B -A B | 0", "Attention"},
    Rule{"A -A B _ _ 0? -A? B? -> B -A B | 0", "com.microsoft.MultiHeadAttention"},
    Rule{"A -A B -A? B? _ _ 0? 0? _ 0? -> B -A B | 0", "com.microsoft.GroupQueryAttention"},
    Rule{"A -A 0? _ 0? 0? -> 0 0", "com.microsoft.Attention"},
    Rule{"A 0 0 -> A", "RotaryEmbedding"},
    Rule{"A _ 0 0 -> A", "com.microsoft.RotaryEmbedding"},
    Rule{"A B C ... -> A+B+C+...", "einsum Einsum"},
    // These do more than the other overloads.
    Rule{"",
         "div.Tensor_mode div.Scalar_mode divide.Tensor_mode divide.Scalar_mode scatter.reduce "
         "scatter.value_reduce"},
};

const Rule* find(std::string_view op) {
  for (const Rule& rule : kRules) {
    for (const auto name : std::views::split(rule.ops, ' ')) {
      if (std::ranges::equal(name, op)) return &rule;
    }
  }
  return nullptr;
}

/// A higher power would leave its operand next to no range.
constexpr double kHighestPower = 4;

std::string rule_of_power(double power) {
  const double halves = 2 * power;
  if (power == 0 || !(std::abs(power) <= kHighestPower) || halves != std::round(halves)) return {};
  return power == std::round(power) ? fmt::format("A -> {}A", power)
                                    : fmt::format("2A -> {}A", halves);
}

}  // namespace

std::string exponent_rule(std::string_view op, std::string_view overload, double power) {
  if (op.ends_with('_')) op.remove_suffix(1);
  if (op == "pow" || op == "Pow") return rule_of_power(power);
  const Rule* rule = find(fmt::format("{}.{}", op, overload));
  if (rule == nullptr) rule = find(op);
  return std::string(rule != nullptr ? rule->text : "");
}

bool may_be_rescaled(const Op& op, Arguments args) {
  if (!op.handle || op.is(kCustom)) return false;
  const bool has_power = args.size() > 1 && args[0].isTensor() && args[1].isScalar() &&
                         !args[1].toScalar().isComplex();
  const std::string rule = exponent_rule(op.short_name(), op.handle->schema().overload_name(),
                                         has_power ? args[1].toScalar().toDouble() : 0);
  return !rule.empty() && !rule.ends_with("| 0");
}

}  // namespace halfwatch::detail
