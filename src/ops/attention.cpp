// Attention, as one op.

#include <ATen/TensorOperators.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <halfwatch/error.h>

#include "core/thresholds.h"
#include "ops/table.h"

namespace halfwatch::detail {
namespace {

/// What a GPU's fused kernel computes, forward or backward. It gives no auxiliary outputs and reads
/// none.
std::vector<at::Tensor> attend(const Op& op, Arguments args) {
  constexpr int64_t kMostScores = int64_t{1} << 20;  // at a time: they are quadratic in the length
  const auto named = [&](std::string_view name) { return op.argument(args, name); };
  const at::ScalarType dtype = named("query").toTensor().scalar_type();
  const at::ScalarType wide = c10::promoteTypes(dtype, at::kFloat);
  const at::Tensor query = named("query").toTensor().to(wide);
  const at::Tensor key = named("key").toTensor().to(wide);
  const at::Tensor value = named("value").toTensor().to(wide);
  const int64_t queries = query.size(2);
  const int64_t keys = key.size(2);
  const bool causal = named("is_causal").toBool();
  // Flash attention aligns its triangle with the last key, and the others with the first.
  const int64_t diagonal = op.name.find("flash") != std::string::npos ? keys - queries : 0;
  if (named("dropout_p").toDouble() != 0 || op.find("q_descale"))
    throw Error("this attention has no reference");
  const double scale = named("scale").toOptional<double>().value_or(1 / std::sqrt(query.size(3)));
  const std::array scores_shape{query.size(0), query.size(1), queries, keys};
  at::Tensor bias = named("attn_bias").isTensor() ? named("attn_bias").toTensor() : at::Tensor();
  if (bias.defined()) bias = bias.expand(scores_shape);

  const bool backward = op.is(kBackward);
  std::vector<at::Tensor> results;
  if (backward) {
    results = {at::zeros_like(query), at::zeros_like(key), at::zeros_like(value)};
    const c10::IValue wanted = named("grad_input_mask");
    if (bias.defined() && !wanted.isNone() && wanted.toBoolList()[3])
      results.push_back(at::zeros(scores_shape, query.options()));
  } else {
    results = {at::zeros({query.size(0), query.size(1), queries, value.size(3)}, query.options())};
  }
  const int64_t rows = std::max<int64_t>(kMostScores / keys, 1);
  for (int64_t sample = 0; sample < query.size(0); ++sample) {
    for (int64_t head = 0; head < query.size(1); ++head) {
      // Several heads of queries may share their keys and values.
      const auto all = [&](const at::Tensor& of) {
        return of[sample][head * of.size(1) / query.size(1)];
      };
      for (int64_t first = 0; first < queries; first += rows) {
        const auto some = [&](const at::Tensor& of) {
          return all(of).slice(0, first, first + rows);
        };
        at::Tensor scores = some(query).mm(all(key).t()) * scale;
        if (bias.defined()) scores += some(bias);
        if (causal) scores += scores.new_full(scores.sizes(), -HUGE_VAL).triu(first + diagonal + 1);
        const at::Tensor weights = at::_safe_softmax(scores, -1);
        if (!backward) {
          some(results[0]).copy_(weights.mm(all(value)));
          continue;
        }
        const at::Tensor gradient = some(args[0].toTensor()).to(wide);
        const at::Tensor of_weights = gradient.mm(all(value).t());
        const at::Tensor of_scores = weights * (of_weights - (weights * of_weights).sum(-1, true));
        some(results[0]).copy_(of_scores.mm(all(key)) * scale);
        all(results[1]).add_(of_scores.t().mm(some(query)), scale);
        all(results[2]).add_(weights.t().mm(gradient));
        if (results.size() > 3) some(results[3]).copy_(of_scores);
      }
    }
  }
  for (at::Tensor& result : results) result = result.to(dtype);
  return results;
}

class Attention : public OpModel {
 public:
  [[nodiscard]] Range output(const OpCall& call) const override {
    if (call.op.is(kBackward)) return gradients(call);
    if (call.inputs.size() < 3 || call.output.position > 0) return Kernel(0).output(call);
    const Range value = as_data(call.at(2));
    const double gain = 1 / (1 - call.named("dropout_p", 0).high);
    Range result = within(gain * value.peak());
    result.cancels = true;
    if (!call.errs()) return result;
    // An error in the scores moves each weight by at most this share.
    const double moved = std::expm1(2 * (scores(call).error + call.named("attn_mask", 0).error +
                                         call.named("attn_bias", 0).error));
    result.error = gain * (value.error + (moved > 0 ? moved * (value.peak() + value.error) : 0));
    result.small = HUGE_VAL;
    return result;
  }

  /// A row of scores that overflow to -Inf passes for one that is masked, and comes out as zeros.
  [[nodiscard]] Inner inner(const OpCall& call) const override {
    if (call.output.dtype == at::kDouble || call.op.is(kBackward) || call.inputs.size() < 3)
      return Inner::fits;
    const bool in_fp16 = call.output.dtype == at::kHalf;
    // Only the math kernel, and only with this switch, holds its scores in fp16.
    if (in_fp16 ? !call.narrow_attention : call.first_output.zeros == 0) return Inner::fits;
    const double limit = limits(in_fp16 ? Format::fp16 : Format::bf16).max;
    return scores(call).peak() < limit ? Inner::fits : Inner::may_overflow;
  }

  [[nodiscard]] Handling handling(const Op& op, Arguments /*args*/,
                                  size_t position) const override {
    const bool mask = op.is(kBackward) || op.parameters[position].name.starts_with("attn_");
    return {Handling::shows | Handling::absorbs | (mask ? Handling::takes_mask : 0U)};
  }

  /// By each query of each head.
  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    if (call.inputs.size() < 3) return std::nullopt;
    if (!call.op.is(kAttention)) {
      const std::optional<Split> rows = by_query_or_key(call);
      return rows ? rows : by_head(call);
    }
    const Operand& output = call.output;
    const int64_t last = output.rank() - 1;
    const int64_t keys = call.inputs[1]->shape[call.inputs[1]->rank() - 2];
    Split split({axes_of(output, 0, last), axes_of(output, last, last + 1)});
    split.group = output.shape[last - 1];
    split.leading = 2;
    split.scratch = 4 * keys;
    for (const Operand* input : call.inputs) {
      const int64_t end = input->rank() - 1;
      const int64_t shift = last - end;
      Axes heads = aligned(axes_of(output, 0, last - 1), *input, shift);
      if (!heads.empty() && heads.back().dim != Axis::kBroadcast) {  // queries may share their keys
        const int64_t sharing = heads.back().size / input->shape[heads.back().dim];
        heads.back().size /= sharing;
        heads.push_back({sharing, Axis::kBroadcast});
      }
      if (input->position == 1 || input->position == 2) {
        split.inputs.push_back({join({heads, nowhere(split.group)}),
                                axes_of(*input, end - 1, end + 1), /*shared=*/true});
      } else {
        const Axes inner{{input->position == 0 ? input->shape[end] : keys, last}};
        split.inputs.push_back(
            {join({heads, aligned(axes_of(output, last - 1, last), *input, shift)}),
             aligned(inner, *input, shift)});
      }
    }
    if (call.argument("is_causal").toBool()) split.adapt = causal(call.op, split.group, keys);
    return split;
  }

  [[nodiscard]] std::vector<at::Tensor> run(const Op& op, Arguments args) const override {
    return op.is(kPadsStatistics) ? attend(op, args) : OpModel::run(op, args);
  }

 private:
  static Range scores(const OpCall& call) {
    const double width = call.inputs[0]->shape.back();
    const Range products = as_data(product_of(as_data(call.at(0)), as_data(call.at(1))));
    return product_of(summed(products, width), call.named("scale", 1 / std::sqrt(width)));
  }

  /// An error in the incoming gradient goes through weights that add up to 1 for each query.
  static Range gradients(const OpCall& call) {
    Range result = Kernel(0).output(call);
    if (!call.errs_only_in(0) || !call.by_autograd || call.inputs.size() < 4 ||
        call.output.position > 2 || !call.named("dropout_p", 0).zero)
      return result;
    const Range gradient = call.range(0);
    const double width = call.inputs[0]->shape.back();
    const double scale = call.named("scale", 1 / std::sqrt(call.inputs[1]->shape.back())).peak();
    const double to_scores = 2 * scale * as_data(call.range(3)).peak();
    // Those that share a head of keys.
    const double queries = static_cast<double>(call.inputs[0]->numel) / width /
                           static_cast<double>(call.inputs[2]->shape[0] * call.inputs[2]->shape[1]);
    const auto of = [&](double terms) { return gradient.error * std::min(terms, gradient.off); };
    const std::array errors{of(width) * to_scores * as_data(call.range(2)).peak(),
                            of(width * queries) * to_scores * as_data(call.range(1)).peak(),
                            of(queries)};
    result.error = errors.at(call.output.position) * (1 + kNegligible);
    return result;
  }

  /// Given each query's logsumexp, the CPU's backward kernel needs no other queries for the
  /// gradient of one, and no other keys for those of a key and its value.
  static std::optional<Split> by_query_or_key(const OpCall& call) {
    if (!call.op.is(kBackward) || call.op.is(kPadsStatistics) || call.inputs.size() < 6 ||
        call.inputs[1]->shape[1] != call.inputs[2]->shape[1] || call.inputs.back()->rank() < 3)
      return std::nullopt;
    const bool by_key = call.output.position > 0;
    const int64_t others = call.inputs[by_key ? 1 : 2]->shape[2];
    Split split({axes_of(call.output, 0, 3), axes_of(call.output, 3, 4)});
    split.group = call.output.shape[2];
    split.leading = 2;
    split.scratch = others;
    for (const Operand* input : call.inputs) {
      const Axes heads = aligned(axes_of(call.output, 0, 2), *input, 0);
      if (call.op.parameters[input->position].name == "attn_mask") {
        split.inputs.push_back({join({heads, aligned({{split.group, by_key ? 3 : 2}}, *input, 0)}),
                                aligned({{others, by_key ? 2 : 3}}, *input, 0)});
      } else if ((input->position == 2 || input->position == 3) == by_key) {
        split.inputs.push_back({axes_of(*input, 0, 3), axes_of(*input, 3, input->rank())});
      } else {
        split.inputs.push_back({join({heads, nowhere(split.group)}),
                                axes_of(*input, 2, input->rank()), /*shared=*/true});
      }
    }
    split.adapt = [&op = call.op, by_key, others, own = split.group](auto& args, auto parts) {
      c10::IValue& mask = args[op.find("attn_mask").value()];
      const at::Tensor query = args[1].toTensor();
      at::Tensor added = mask.isTensor() && mask.toTensor().defined()
                             ? mask.toTensor().clone(at::MemoryFormat::Contiguous)
                             : at::zeros({1, 1, std::ssize(parts), others}, query.options());
      const bool causal = std::exchange(args[op.find("is_causal").value()], false).toBool();
      for (int64_t i = 0; causal && i < std::ssize(parts); ++i) {
        const int64_t place = parts[i] % own;
        added.select(2, i)
            .slice(2, by_key ? 0 : place + 1, by_key ? place : others)
            .fill_(-HUGE_VAL);
      }
      mask = by_key ? added.transpose(2, 3).contiguous() : added;
    };
    return split;
  }

  /// By each head of keys, with the heads of queries that share it.
  static std::optional<Split> by_head(const OpCall& call) {
    const auto* key = std::ranges::find(call.inputs, call.op.find("key"), &Operand::position);
    if (key == call.inputs.end() || (*key)->rank() != 4 || call.output.rank() != 4 ||
        call.output.position > (call.op.is(kBackward) ? 2 : 0))
      return std::nullopt;
    const int64_t samples = call.output.shape[0];
    const int64_t heads = (*key)->shape[1];
    const auto cut = [&](const Operand& tensor) {
      if (tensor.rank() < 3) return uncut(tensor, samples * heads);
      const int64_t sharing = std::max<int64_t>(tensor.shape[1] / heads, 1);
      return Cut{aligned({{samples, 0}, {heads, 1, sharing}}, tensor, 0),
                 join({{{sharing, 1}}, axes_of(tensor, 2, tensor.rank())})};
    };
    Split split(cut(call.output));
    for (const Operand* input : call.inputs) {
      if (input->rank() == 3 && call.op.parameters[input->position].name != "logsumexp")
        return std::nullopt;
      split.inputs.push_back(cut(*input));
    }
    return split;
  }

  /// Spells the causal mask out, since the queries of a tile are not all there are.
  static Split::Adapt causal(const Op& op, int64_t queries, int64_t keys) {
    return [&op, queries, keys](auto& args, auto parts) {
      at::Tensor seen = at::empty({1, 1, std::ssize(parts), keys}, at::kBool);
      bool* next = seen.mutable_data_ptr<bool>();
      for (const int64_t part : parts) {
        for (int64_t key = 0; key < keys; ++key) *next++ = key <= part % queries;
      }
      seen = seen.to(args[0].toTensor().device());
      c10::IValue& mask = args[op.find("attn_mask").value()];
      mask = !mask.isTensor() || !mask.toTensor().defined() ? seen
             : mask.toTensor().is_floating_point() ? mask.toTensor().masked_fill(~seen, -HUGE_VAL)
                                                   : mask.toTensor().logical_and(seen);
      args[op.find("is_causal").value()] = false;
    };
  }
};

/// A whole layer, whose steps are each rounded to the narrow format.
class AttentionLayer final : public OpModel {
  [[nodiscard]] Handling handling(const Op& /*op*/, Arguments /*args*/,
                                  size_t /*position*/) const override {
    return {Handling::shows | Handling::absorbs | Handling::takes_mask};
  }
};

}  // namespace

void add_attention_family(OpTable& table) {
  table.add("scaled_dot_product_attention", kAttention | kSoftmax | kHidesInFp16, Attention());
  table.add("_scaled_dot_product_attention_math _scaled_dot_product_flash_attention_for_cpu",
            kSoftmax | kAuxiliary, Attention());
  table.add("_scaled_dot_product_flash_attention_for_cpu_backward", 0, Attention());
  table.add(
      "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention "
      "_scaled_dot_product_cudnn_attention _scaled_dot_product_fused_attention_overrideable",
      kPadsStatistics | kAuxiliary | kSoftmax, Attention());
  table.add(
      "_scaled_dot_product_flash_attention_backward "
      "_scaled_dot_product_efficient_attention_backward "
      "_scaled_dot_product_cudnn_attention_backward "
      "_scaled_dot_product_fused_attention_overrideable_backward",
      kPadsStatistics | kRandom, Attention());
  // The kernels below those, whose sequences may be packed or paged.
  table.add(
      "_flash_attention_forward _flash_attention_forward_no_dropout_inplace "
      "_efficient_attention_forward _cudnn_attention_forward",
      kPadsStatistics | kUnrepeatable | kAuxiliary | kSoftmax, AttentionLayer());
  table.add("_flash_attention_backward _efficient_attention_backward _cudnn_attention_backward",
            kPadsStatistics | kUnrepeatable);
  table.add("_native_multi_head_attention _transformer_encoder_layer_fwd",
            kSoftmax | kHidesInFp16 | kHidesExtremes, AttentionLayer());
}

}  // namespace halfwatch::detail
