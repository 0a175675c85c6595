// Sums and the like along a dimension, over windows, or at places that indices name. Softmax is one
// of them, since it divides by such a sum.

#include <ATen/ops/searchsorted.h>
#include <ATen/ops/tensor.h>

#include "core/thresholds.h"
#include "ops/table.h"

namespace halfwatch::detail {
namespace {

/// How many elements go into each one of the output.
double reduced_count(const OpCall& call) {
  return call.inputs.empty() ? 0 : static_cast<double>(call.inputs[0]->numel) / call.output.numel;
}

double slice_length(const OpCall& call) {
  const Operand& tensor = call.output;
  const int64_t dim = call.argument("dim").toInt();
  return tensor.shape.empty() ? 1 : tensor.shape[(dim + tensor.rank()) % tensor.rank()];
}

Range total(const OpCall& call) {
  return either(summed(call.at(0), reduced_count(call), /*once=*/true), point(0));
}

Range running_total(const OpCall& call) {
  return summed(call.at(0), slice_length(call), /*once=*/true);
}

/// With weights that add up to at most 1, none of which is below `least_weight` but for zeros.
Range weighted_mean(const Range& term, double least_weight) {
  Range mean = either(summed(term, 1), point(0));
  mean.least = least_weight > 0 ? term.least * least_weight : 0;
  return mean;
}

Range pooled_mean(const OpCall& call) {
  if (!call.argument("divisor_override").isNone()) return OpModel().output(call);
  const c10::IValue& window = call.argument("kernel_size");
  double count = call.inputs.empty() ? 1 : call.inputs[0]->numel;
  for (const int64_t size : window.isNone() ? std::vector<int64_t>() : window.toIntVector())
    count *= static_cast<double>(size) * size;
  return weighted_mean(call.at(0), 1 / count);
}

double order_of(const OpCall& call) {
  return number_in(call.argument(call.op.find("ord") ? "ord" : "p")).value_or(2);
}

Range vector_norm(const OpCall& call) {
  const double order = order_of(call);
  if (!(order >= 1) || call.argument("p").isString()) return OpModel().output(call);
  Range size = magnitude_of(as_data(call.at(0)));
  // The kernel raises each term to that power in fp32.
  if (std::isfinite(order) && std::pow(size.least, order) <= limits(Format::fp32).min_normal)
    size.least = 0;
  return either(summed(size, std::pow(reduced_count(call), 1 / order), /*once=*/true), point(0));
}

Range softmax(const OpCall& call) {
  const Range scores = call.at(0);
  // A mask's weight is zero in fp64 too, unless it is all that a row has.
  const double spread = scores.high - scores.low + (scores.mask_peak > 0 ? kRoundedMask : 0);
  const double moved = std::expm1(2 * scores.error);  // as a share of each weight
  return {.low = 0,
          .high = 1,
          .least = std::exp(-spread) / slice_length(call),
          .error = moved > kNegligible / 2 ? moved : 0,
          .small = HUGE_VAL};
}

/// y * (g - sum(g * y)), of a gradient g and weights y.
Range softmax_backward(const OpCall& call) {
  Range result = Kernel(0).output(call);
  if (!call.errs()) return result;
  const Range gradient = as_data(call.at(0));
  const Range weights = call.at(1);
  const double length = slice_length(call);
  const double total = call.by_autograd ? 1 + kNegligible : length * weights.peak();
  const double mean_error =
      gradient.error * std::min(total, gradient.off * weights.peak()) +
      weights.error * std::min(length, weights.off) * (gradient.peak() + gradient.error);
  result.error = (weights.peak() + weights.error) * (gradient.error + mean_error) +
                 weights.error * gradient.peak() * (1 + total);
  return result;
}

/// Of scores less their largest, or with it.
Range log_of_weights(const OpCall& call) {
  const Range scores = call.at(0);
  const double count = call.inputs.empty() ? 1 : call.inputs[0]->numel;
  Range shift = within(scores.peak() + std::log(count));
  shift.error = scores.error;
  Range result = sum_of(scores, shift);
  result.least = 0;
  result.small = HUGE_VAL;
  return result;
}

class Reduction : public Kernel {
 public:
  enum class Folds : uint8_t { no, yes, averaging };

  explicit Reduction(unsigned flags, Transfer transfer = nullptr, Folds folds = Folds::no)
      : Kernel(flags, transfer), folds_(folds) {}

  [[nodiscard]] Inner inner(const OpCall& call) const override {
    if (call.op.is(kHidesInFp16)) return OpModel::inner(call);  // NOLINT(*-parent-virtual-call)
    if (!call.op.is(kHidesExtremes) || call.output.dtype == at::kDouble) return Inner::fits;
    // Its powers are summed in fp32. An overflow there shows.
    const double order = order_of(call);
    const double largest = std::pow(call.at(0).peak(), std::isfinite(order) ? order : 1);
    return largest > 0 && largest < 1 / (kSquaresOverflow * kSquaresOverflow) ? Inner::may_flush
                                                                              : Inner::fits;
  }

  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    return along_dim(call);
  }

  [[nodiscard]] Split split_further(const OpCall& call, Split coarse) const override {
    coarse.averages = folds_ == Folds::averaging;
    const bool folds = folds_ != Folds::no && call.output.position == 0 && order_of(call) != 0;
    return folds ? folded(call, std::move(coarse)) : coarse;
  }

 private:
  Folds folds_;
};

/// Pooling and resizing of images.
class Pooling final : public Kernel {
 public:
  using Kernel::Kernel;

  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t /*tile*/) const override {
    return by_leading_dims(call, 1);
  }
  [[nodiscard]] Split split_further(const OpCall& call, Split coarse) const override {
    return (call.output.rank() == 4 ? by_channel(call) : std::nullopt).value_or(std::move(coarse));
  }
};

Range pooled_pick(const OpCall& call) {
  Range picked = either(call.at(0), call.at(0));
  picked.small += call.op.is(kPicks) ? picked.error : 0;
  return call.output.floating() ? picked : abrupt(whole_numbers(), {picked});
}

/// Each row of the table gets the sum of the gradients of the places that named it.
class EmbeddingBackward final : public Kernel {
 public:
  using Kernel::Kernel;

  [[nodiscard]] Range output(const OpCall& call) const override {
    // The zeros of all the other rows would pass for suspects, and a replay costs little.
    const Range sum = scattered_sum(call, point(0), call.at(0));
    return call.output.numel > kLargeSum ? abrupt(sum, {sum}) : sum;
  }

  /// The parts are the rows of each block of columns.
  [[nodiscard]] std::optional<Split> split(const OpCall& call, int64_t tile) const override {
    if (call.inputs.size() != 2 || call.output.rank() != 2) return std::nullopt;
    const Operand& gradient = *call.inputs[0];
    const int64_t last = gradient.rank() - 1;
    const int64_t count = call.output.shape[0];
    const int64_t columns = call.output.shape[1];
    const int64_t width = block_width(columns, call.inputs[1]->numel, tile);
    Split split({{{columns / width, 1, width}, {count, 0}}, {{width, 1}}});
    split.group = count;
    split.inputs = {{join({{{columns / width, last, width}}, nowhere(count)}),
                     join({axes_of(gradient, 0, last), {{width, last}}}), /*shared=*/true},
                    uncut(*call.inputs[1], split.parts)};
    split.named_by = 1;
    split.adapt = [count](std::vector<c10::IValue>& args, std::span<const int64_t> parts) {
      const int64_t first = parts[0] / count * count;
      const at::Tensor indices = args[1].toTensor().flatten().to(at::kLong);
      const at::Tensor rows =
          at::tensor(at::IntArrayRef(parts.data(), parts.size())).sub_(first).to(indices.device());
      const at::Tensor places = at::searchsorted(rows, indices).clamp_max_(std::ssize(parts) - 1);
      const at::Tensor named = rows.take(places).eq(indices).nonzero().flatten();
      const auto padding = std::ranges::find(parts, first + args[3].toInt());
      args[0] = args[0].toTensor().reshape({indices.numel(), -1}).index_select(0, named);
      args[1] = places.take(named);
      args[2] = std::ssize(parts);
      args[3] = padding != parts.end() ? padding - parts.begin() : -1;
    };
    return split;
  }
};

}  // namespace

Range scattered_sum(const OpCall& call, const Range& start, const Range& source) {
  double places = 1;
  Range indices = whole_numbers();
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    if (call.inputs[i]->floating() || call.inputs[i]->position == 0) continue;
    places *= call.inputs[i]->numel;
    indices = either(indices, call.range(i));
  }
  return abrupt(sum_of(start, either(summed(source, places), point(0))), {indices});
}

void add_reduce_family(OpTable& table) {
  using enum Reduction::Folds;
  constexpr unsigned kShows = Handling::shows;
  constexpr unsigned kWeighs = Handling::shows | Handling::absorbs | Handling::takes_mask;
  table.add("sum", kReduces | kExact, Reduction(kShows, total, yes));
  table.add("nansum", kExact, Reduction(Handling::cleans_nan, total, yes));
  table.add("cumsum", kExact, Reduction(0, running_total));
  table.add(
      "mean", kReduces,
      Reduction(
          kShows, [](const OpCall& x) { return weighted_mean(x.at(0), 1 / reduced_count(x)); },
          averaging));
  table.add("norm linalg_vector_norm", kReduces | kHidesExtremes, Reduction(0, vector_norm, yes));
  table.add("var std var_mean std_mean", kReduces | kHidesExtremes, Reduction(kShows));
  table.add("linalg_norm", kReduces);
  table.add("any all", 0, Reduction(0, nullptr, yes));
  // Each factor may be rounded to the narrow format.
  const auto unknown = [](const OpCall& x) { return OpModel().output(x); };
  constexpr uint64_t kUnknownInside = kHidesInFp16 | kHidesExtremes;
  table.add("prod", kReduces | kUnknownInside, Reduction(Handling::grows, unknown, yes));
  table.add("cumprod", kUnknownInside, Reduction(Handling::grows, unknown));
  table.add("nanmean nanmedian nanquantile", 0, Kernel(Handling::cleans_nan));
  table.add("cosine_similarity", kNormalizes | kUnknownInside,
            Reduction(kShows | Handling::mixes_mask));
  table.add("glu", 0, Reduction(0, unknown));

  table.add("softmax _softmax _safe_softmax", kSoftmax | kProbabilities,
            Reduction(kWeighs, softmax));
  table.add("log_softmax _log_softmax", kSoftmax | kProbabilities | kLogarithms,
            Reduction(kWeighs, log_of_weights));
  table.add("logsumexp", kSoftmax, Reduction(kWeighs, log_of_weights, yes));
  table.add("_softmax_backward_data", 0, Reduction(kWeighs, softmax_backward));
  table.add("_log_softmax_backward_data", 0, Reduction(kWeighs));
  table.add("_masked_softmax cross_entropy_loss", kSoftmax | kProbabilities, Kernel(kWeighs));

  table.add("avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", 0,
            Pooling(kShows, pooled_mean));
  table.add("upsample_bilinear2d", 0,
            Pooling(kShows, [](const OpCall& x) { return weighted_mean(x.at(0), 1 / kModerate); }));
  constexpr unsigned kPicked = Handling::copies | Handling::takes_mask;
  table.add("max_pool1d max_pool2d max_pool3d max_pool2d_with_indices", kPicks | kExact,
            Pooling(kPicked | Handling::ranks, pooled_pick));
  table.add("upsample_nearest2d", kMoves | kExact, Pooling(kPicked, pooled_pick));

  table.add("index_add scatter_add", kExact, Kernel(kShows, [](const OpCall& x) {
              return scattered_sum(x, x.at(0), product_of(x.at(3), x.named("alpha", 1)));
            }));
  table.add("embedding_backward embedding_dense_backward", kExact, EmbeddingBackward(kWeighs));
}

}  // namespace halfwatch::detail
