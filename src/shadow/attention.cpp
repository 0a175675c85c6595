#include "shadow/attention.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_safe_softmax.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>
#include <halfwatch/error.h>

#include <cmath>

namespace halfwatch::detail {

std::vector<at::Tensor> attend(const Op& op, Arguments args) {
  constexpr int64_t kMostScores = int64_t{1} << 20;  // at a time: they are quadratic in the length
  const auto named = [&](std::string_view name) {
    const auto place = op.find(name);
    return place ? args[*place] : c10::IValue();
  };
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
    throw Error("this attention has no counterpart");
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

}  // namespace halfwatch::detail
