#include "core/op_table.h"

#include <array>
#include <unordered_map>

namespace halfwatch::detail {
namespace {

struct Row {
  uint64_t traits;
  std::string_view names;
};

constexpr std::array kRows = std::to_array<Row>({
    {kAllocates | kShapeOnly,
     "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"},
    {kAllocates, "resize resize_as _resize_output"},
    {kShapeOnly,
     "zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones "
     "new_full"},
    {kOverwrites,
     "copy fill zero normal uniform bernoulli random exponential cauchy log_normal geometric"},
    {kBorrowsType, "type_as to expand_as view_as reshape_as resize_as"},
    {kMoves | kCasts | kKeepsOrder,
     "to _to_copy type_as copy _autocast_to_reduced_precision _autocast_to_full_precision"},
    {kMoves | kKeepsOrder, "clone contiguous reshape reshape_as flatten ravel lift_fresh_copy"},
    {kMoves,
     "cat concat concatenate stack hstack vstack repeat tile "
     "repeat_interleave flip roll pad constant_pad_nd fill full full_like new_full "
     "scalar_tensor pin_memory slice_backward select_backward pixel_shuffle pixel_unshuffle im2col "
     "upsample_nearest1d upsample_nearest2d upsample_nearest3d diag_embed"},
    {kPicks,
     "index index_select gather take take_along_dim masked_select nonzero embedding _unsafe_index "
     "topk sort amax amin max_pool1d max_pool2d max_pool3d max_pool2d_with_indices diag"},
    {kReplaces,
     "where masked_fill masked_scatter index_put _index_put_impl index_copy index_fill scatter "
     "slice_scatter select_scatter tril triu fill_diagonal"},
    {kAdds, "add sub rsub subtract"},
    {kProduct, "mul multiply div divide true_divide pow square sqrt reciprocal neg abs outer"},
    {kDivides, "div divide true_divide"},
    {kPositive, "exp exp2 sigmoid softplus softmax _softmax _safe_softmax"},
    {kMixes,
     "linear matmul mm bmm mv dot addmm addmv baddbmm addbmm einsum tensordot bilinear _scaled_mm "
     "conv1d conv2d conv3d convolution _convolution conv_transpose1d conv_transpose2d "
     "conv_transpose3d convolution_backward _grouped_mm"},
    {kAddsBias, "addmm addmv baddbmm addbmm"},
    {kReduces, "sum mean var std var_mean std_mean prod norm linalg_vector_norm linalg_norm"},
    {kNormalizes,
     "layer_norm native_layer_norm rms_norm _fused_rms_norm group_norm native_group_norm "
     "instance_norm batch_norm cosine_similarity"},
    {kSoftmax | kLimits,
     "softmax _softmax _safe_softmax _masked_softmax log_softmax _log_softmax logsumexp "
     "cross_entropy_loss scaled_dot_product_attention _scaled_dot_product_attention_math "
     "_scaled_dot_product_flash_attention_for_cpu _native_multi_head_attention "
     "_transformer_encoder_layer_fwd"},
    {kLimits,
     "tanh sigmoid hardsigmoid erf erfc atan exp exp2 expm1 relu relu6 elu selu celu softplus "
     "log_sigmoid sign sgn reciprocal logaddexp threshold"},
    {kGuards | kLimits,
     "clamp clip clamp_min clamp_max hardtanh minimum maximum min max fmin fmax"},
    {kGuards, "nan_to_num"},
    {kCleansNan, "nan_to_num nansum nanmean nanmedian nanquantile fmin fmax"},
    {kPole,
     "div divide true_divide floor_divide addcdiv reciprocal rsqrt pow float_power log log2 log10 "
     "log1p logit special_logit xlogy atanh lgamma digamma erfinv"},
    {kGrows,
     "exp exp2 expm1 pow float_power cosh sinh prod cumprod ldexp i0 matrix_exp linalg_matrix_exp"},
    {kAuxiliary,
     "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit "
     "_native_batch_norm_legit_no_training _batch_norm_impl_index cudnn_batch_norm _fused_rms_norm "
     "_weight_norm_interface nll_loss_forward nll_loss2d_forward log_sigmoid_forward _ctc_loss "
     "_scaled_dot_product_attention_math _scaled_dot_product_flash_attention_for_cpu"},
    {kPadsStatistics | kAuxiliary | kSoftmax | kLimits,
     "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
     "_scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable"},
    {kPadsStatistics | kRandom,
     "_scaled_dot_product_flash_attention_backward "
     "_scaled_dot_product_efficient_attention_backward "
     "_scaled_dot_product_cudnn_attention_backward "
     "_scaled_dot_product_fused_attention_overrideable_backward"},
    // The kernels below those, whose sequences may be packed or paged.
    {kPadsStatistics | kUnrepeatable | kAuxiliary | kSoftmax | kLimits,
     "_flash_attention_forward _flash_attention_forward_no_dropout_inplace "
     "_efficient_attention_forward _cudnn_attention_forward"},
    {kPadsStatistics | kUnrepeatable,
     "_flash_attention_backward _efficient_attention_backward _cudnn_attention_backward"},
    {kKeepsAverages,
     "batch_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm instance_norm"},
    {kNeverFlushes,
     "relu relu6 abs neg sign sgn floor ceil round trunc frac remainder fmod threshold "
     "threshold_backward hardtanh_backward sqrt log log2 log10 log1p expm1 sin cos tanh sum cumsum "
     "nansum logsumexp log_softmax _log_softmax index_add scatter_add "
     "embedding_backward embedding_dense_backward max_pool2d_with_indices_backward"},
    {kGentle,
     "relu relu6 leaky_relu elu abs neg tanh sigmoid gelu silu mish softplus erf sin cos mean "
     "avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d "
     "upsample_bilinear2d logsumexp "
     "clamp clip clamp_min clamp_max hardtanh minimum maximum min max nan_to_num"},
    {kSums,
     "sum cumsum nansum norm linalg_vector_norm index_add scatter_add embedding_backward "
     "embedding_dense_backward "
     "max_pool2d_with_indices_backward"},
    {kScalesGradient, "gelu_backward silu_backward tanh_backward sigmoid_backward"},
    {kRanks, "argmax argmin argsort sort topk max min"},
    {kTestsFinite, "isnan isinf isfinite isposinf isneginf"},
    {kChecksGradients | kUnrepeatable, "_amp_foreach_non_finite_check_and_unscale"},
    {kEndsScaledStep | kUnrepeatable, "_amp_update_scale"},
    {kNeedsDigits, "sin cos tan polar floor ceil round trunc frac remainder fmod floor_divide"},
    {kPointwise,
     "where masked_fill gelu silu mish softplus elu selu celu leaky_relu hardswish hardsigmoid "
     "hardtanh relu6 threshold log_sigmoid isfinite isinf floor_divide __and__ __or__ __xor__ "
     "__iand__ __ior__ hardtanh_backward leaky_relu_backward softplus_backward"},
    {kAlongDim,
     "softmax _softmax _safe_softmax log_softmax _log_softmax _softmax_backward_data "
     "_log_softmax_backward_data sum nansum mean var std var_mean std_mean prod norm "
     "linalg_vector_norm logsumexp amax amin max min argmax argmin any all cumsum cumprod sort "
     "argsort topk gather index_select cat concat glu cosine_similarity slice_backward"},
    {kMatmul, "linear matmul mm bmm addmm baddbmm"},
    {kAttention, "scaled_dot_product_attention"},
    {kPerSample,
     "conv1d conv2d conv3d convolution _convolution conv_transpose1d conv_transpose2d "
     "conv_transpose3d group_norm instance_norm batch_norm max_pool2d avg_pool2d "
     "adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d"},
    {kFolds, "sum nansum mean prod amax amin max min any all norm linalg_vector_norm logsumexp"},
    {kByValue,
     "nonzero topk sort amax amin max_pool1d max_pool2d max_pool3d max_pool2d_with_indices"},
    {kAsserts, "multinomial bernoulli poisson binary_cross_entropy normal _assert_async"},
    {kTakesFp8, "_scaled_mm"},
    {kScatters, "index_copy index_put _index_put_impl scatter"},
    {kAdopts, "lift_fresh"},
    {kUnrepeatable, "from_file set record_stream pin_memory _pin_memory _print _assert_async"},
    {kTransparent, "_backward"},
});

constexpr std::array kPureViews = std::to_array<const char*>({
    "alias",         "as_strided",     "chunk",        "detach",
    "expand",        "narrow",         "numpy_T",      "permute",
    "select.int",    "slice.Tensor",   "split.Tensor", "split_with_sizes",
    "squeeze",       "squeeze.dim",    "squeeze.dims", "t",
    "transpose.int", "unbind.int",     "unsqueeze",    "view",
    "_unsafe_view",  "_reshape_alias",
});

}  // namespace

uint64_t traits_of(std::string_view name) {
  static const auto* const table = [] {
    auto* traits = new std::unordered_map<std::string_view, uint64_t>;
    for (const Row& row : kRows) {
      for (size_t begin = 0; begin < row.names.size();) {
        const size_t end = std::min(row.names.find(' ', begin), row.names.size());
        (*traits)[row.names.substr(begin, end - begin)] |= row.traits;
        begin = end + 1;
      }
    }
    return traits;
  }();
  const auto found = table->find(name);
  return found == table->end() ? 0 : found->second;
}

std::span<const char* const> pure_views() { return kPureViews; }

}  // namespace halfwatch::detail
