// The part of DenseReplayer that replays rows of a matmul.

#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "scan/parallel.h"
#include "shadow/dense_replayer.h"
#include "shadow/few_rows.h"
#include "trace/keep.h"

namespace halfwatch::detail {
namespace {

/// Picking slices of the weight pays if no more than one in so many is wanted.
constexpr int64_t kSparse = 4;

/// Of some terms of each row, or of all of them if `places` is undefined.
Estimate terms_of(const Estimate& rows, const at::Tensor& places, int64_t first, int64_t count) {
  const auto some = [&](const at::Tensor& all) {
    if (!all.defined()) return all;
    return places.defined() ? all.index_select(1, places.narrow(0, first, count))
                            : all.narrow(1, first, count);
  };
  return {some(rows.values), some(rows.slack)};
}

/// Of the terms that are not zero in every row. Undefined if those are most.
at::Tensor places_of_terms(const Estimate& rows) {
  const at::Tensor sizes = rows.values.abs();
  if (rows.slack.defined()) sizes.add_(rows.slack);
  const at::Tensor places = sizes.amax(0).nonzero().flatten();
  return places.numel() * kSparse <= sizes.size(1) ? places : at::Tensor();
}

/// For fp64 `sums` and `left`, and a `weight` in any dtype.
void add_product(const at::Tensor& sums, const at::Tensor& left, const at::Tensor& weight) {
  constexpr int64_t kFewRows = 32;
  constexpr int64_t kColumns = 32;  // for a thread at a time
  const bool fits_fp32 = weight.is_floating_point() && weight.itemsize() <= sizeof(float);
  if (!weight.is_cpu() || !fits_fp32 || left.size(0) > kFewRows || weight.size(1) < kColumns) {
    sums.addmm_(left, in_fp64(weight));
    return;
  }
  const at::Tensor terms = left.stride(1) == 1 ? left : left.contiguous();
  at::Tensor factors = weight.to(at::kFloat);
  const bool transposed = factors.stride(0) == 1 && factors.size(0) > 1;
  if (!transposed && factors.stride(1) != 1) factors = factors.contiguous();
  const FewRows product{{sums.mutable_data_ptr<double>(), sums.stride(0)},
                        {terms.const_data_ptr<double>(), terms.stride(0)},
                        {factors.const_data_ptr<float>(), factors.stride(transposed ? 1 : 0)},
                        transposed,
                        terms.size(0),
                        terms.size(1)};
  const int64_t columns = sums.size(1);
  in_parallel((columns + kColumns - 1) / kColumns, [&](int64_t begin, int64_t end) {
    add_few_rows(product, begin * kColumns, std::min(end * kColumns, columns));
  });
}

/// Adds `a` times `b` to the columns of `sum` from `first` on.
void add_product(Estimate& sum, int64_t first, const Estimate& a, const Estimate& b) {
  const int64_t count = b.values.size(1);
  add_product(sum.values.narrow(1, first, count), a.values, b.values);
  if (!a.slack.defined() && !b.slack.defined()) return;
  if (!sum.slack.defined()) sum.slack = at::zeros_like(sum.values);
  at::Tensor slack = sum.slack.narrow(1, first, count);
  const at::Tensor sizes = b.slack.defined() ? b.values.abs().add_(b.slack) : b.values.abs();
  if (a.slack.defined()) add_product(slack, a.slack, sizes);
  if (b.slack.defined()) slack.addmm_(a.values.abs(), b.slack);
}

}  // namespace

/// Where the op has lost nothing itself, it is enough to multiply the errors. They are mostly few,
/// and then little of the weight is read.
Estimate DenseReplayer::multiply(const Selection& rows, bool corrected) {
  const Value& output = call_.output;
  const Terms terms = corrected ? Terms::true_values : Terms::actual_values;
  const at::Tensor given = intact(step_, output);
  if (!operands_.sound_above || operands_.truths[split_.product.value().left + 1] ||
      !given.defined() || has_non_finite(output))
    return sum_terms(rows, terms, {});
  const Block block = block_in(output, split_.output, rows);
  if (wide_rows_.first != block) {
    const at::Tensor actual = in_fp64(block.read(given)).reshape({rows.count, -1});
    const at::Tensor small = actual.abs().amin(0).le(*operands_.sound_above).nonzero().flatten();
    if (small.numel() * kSparse > actual.size(1)) return sum_terms(rows, terms, {});
    wide_rows_ = {block, small.numel() == 0
                             ? actual
                             : actual.index_copy(
                                   1, small, sum_terms(rows, Terms::actual_values, small).values)};
  }
  if (!corrected) return {wide_rows_.second};
  Estimate sum = sum_terms(rows, Terms::errors, {});
  sum.values.add_(wide_rows_.second);
  return sum;
}

Estimate DenseReplayer::read_terms(const Share& share, Terms terms) const {
  if (terms != Terms::errors) return read(share, terms == Terms::true_values);
  const at::Tensor actual = read(share, /*corrected=*/false).values;
  const Estimate truth = operands_.truths[share.input] ? truth_of(share, actual) : Estimate{actual};
  return {truth.values.sub(actual), truth.slack};
}

/// A stretch of the summed dimension at a time, so that each element of the weight is read once.
Estimate DenseReplayer::sum_terms(const Selection& rows, Terms terms, const at::Tensor& picked) {
  constexpr int64_t kLeastStretch = 64;
  constexpr int64_t kLeastWidth = 32;
  const Split::Product& product = split_.product.value();
  const Share left = share_of(product.left, rows);
  const Share right = share_of(product.left + 1, rows);
  const int64_t depth = split_.inputs[product.left].inner_size();
  const int64_t columns = picked.defined() ? picked.numel() : split_.output.inner_size();
  // A block of the weight is best read along its memory.
  const size_t summed = product.transposed ? 1 : 0;
  const int64_t summed_dim = split_.inputs[right.input].inner[summed].dim;
  const bool along_depth = step_.inputs[right.input].strides[summed_dim] == 1;
  const int64_t block = 4 * tile_;
  const int64_t stretch = std::min(
      depth, std::max(along_depth ? std::min(block / kLeastWidth, kRowsShare * tile_ / rows.count)
                                  : block / std::max(columns, rows.count),
                      kLeastStretch));
  const int64_t width = std::max<int64_t>(block / stretch, 1);
  const int64_t span = std::max<int64_t>(block / rows.count / stretch, 1) * stretch;  // of the rows
  const auto upright = [&](const at::Tensor& x) {
    return product.transposed && x.defined() ? x.t() : x;
  };
  const bool sound_weight = !operands_.truths[right.input] || terms == Terms::actual_values;
  const bool skips_zeros = sound_weight && !has_non_finite(call_.output);

  Estimate sum{at::zeros({rows.count, columns}, at::device(call_.device).dtype(at::kDouble))};
  for (int64_t begin = 0; begin < depth; begin += span) {
    const int64_t length = std::min(span, depth - begin);
    const Estimate all = read_terms(left.narrowed(0, begin, length), terms);
    const Share weight = right.narrowed(summed, begin, length);
    const at::Tensor places = skips_zeros ? places_of_terms(all) : at::Tensor();
    const int64_t wanted = places.defined() ? places.numel() : length;
    for (int64_t k = 0; k < wanted; k += stretch) {
      const int64_t count = std::min(stretch, wanted - k);
      const Estimate a = terms_of(all, places, k, count);
      for (int64_t n = 0; n < columns; n += width) {
        stop_if_interrupted(*step_.op);
        const int64_t across = std::min(width, columns - n);
        Share some = places.defined() ? weight : weight.narrowed(summed, k, count);
        if (!picked.defined()) some = some.narrowed(1 - summed, n, across);
        if (!sound_weight) {
          const Estimate b = read(some, /*corrected=*/true);
          add_product(sum, n, a, {upright(b.values), upright(b.slack)});
          continue;
        }
        at::Tensor b = some.held.read(tensor_of(step_.inputs[right.input]));
        if (places.defined()) b = b.index_select(summed, places.narrow(0, k, count));
        if (picked.defined()) b = b.index_select(1 - summed, picked.narrow(0, n, across));
        add_product(sum, n, a, {upright(b)});
      }
    }
  }
  if (product.alpha != 1) sum.values.mul_(product.alpha);
  if (sum.slack.defined()) sum.slack.mul_(std::abs(product.alpha));
  if (!product.bias) return sum;
  const Estimate bias =
      terms_of(read_terms(share_of(*product.bias, rows), terms), picked, 0, columns);
  sum.values.add_(bias.values, product.beta);
  if (!bias.slack.defined()) return sum;
  if (!sum.slack.defined()) sum.slack = at::zeros_like(sum.values);
  sum.slack.add_(bias.slack, std::abs(product.beta));
  return sum;
}

}  // namespace halfwatch::detail
