#include "verdict/row_bounds.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <numeric>

namespace halfwatch::detail {
namespace {

/// Of an operand's slices along the summed dimension.
struct Slices {
  at::Tensor peak;
  at::Tensor sum;  // of the magnitudes
  at::Tensor error;
};

/// The most in any column of the weight.
struct Columns {
  double peak = HUGE_VAL;
  double sum = HUGE_VAL;
  double error = 0;  // in all of it together
  bool measured = false;
};

class RowBounds {
 public:
  RowBounds(const ShadowTaint::DeferredReplay& how, const DenseReplayer& replayer, RowErrors from)
      : how_(how),
        replayer_(replayer),
        split_(replayer.split()),
        product_(split_.product.value()),
        from_(from) {}

  /// Of rows that share their weight.
  at::Tensor of(const Selection& rows, const at::Tensor& enough, bool many) {
    const size_t right = product_.left + 1;
    const Slices left = measure(product_.left, rows, /*summed=*/0);
    if (std::exchange(group_, rows.first / split_.group) != rows.first / split_.group) {
      const Value& weight = how_.step->inputs[right];
      const Stats* const stats = weight.known();
      const bool only_zeros = stats != nullptr && bound_of(right).small == 0 &&
                              std::ranges::count(weight.strides, 0) == 0;
      columns_ = {
          .peak = stats != nullptr ? peak(*stats) : kWideLimit,
          .error = bound_of(right).error *
                   static_cast<double>(only_zeros ? std::min(stats->zeros, depth()) : depth())};
    }
    at::Tensor errors = combine(left);
    if (columns_.measured || !many || errors.le(enough).all().item<bool>()) return errors;
    const Slices weight = measure(right, rows, product_.transposed ? 1 : 0);
    columns_ = {has_peak() ? columns_.peak : weight.peak.max().item<double>(),
                weight.sum.max().item<double>(), weight.error.max().item<double>(),
                /*measured=*/true};
    return combine(left);
  }

 private:
  /// More than a cascaded sum in fp32 can be off by.
  static constexpr double kRounding = 1 + 1e-4;

  [[nodiscard]] int64_t depth() const { return split_.inputs[product_.left].inner_size(); }
  /// Whether the weight's statistics have what to measure it would give.
  [[nodiscard]] bool has_peak() const {
    return split_.group == split_.parts && how_.step->inputs[product_.left + 1].known() != nullptr;
  }
  [[nodiscard]] Bound bound_of(size_t input) const {
    return how_.operands[input] ? how_.operands[input]->bound : Bound();
  }

  /// `summed` is one of the cut's inner axes. It goes a stretch of the outermost one at a time.
  [[nodiscard]] Slices measure(size_t input, const Selection& rows, int64_t summed) const {
    const Value& value = how_.step->inputs[input];
    const Cut& cut = split_.inputs[input];
    const Bound bound = bound_of(input);
    // An operand's sizes only scale the errors of the other.
    const bool needs_sizes = bound_of(input == product_.left ? input + 1 : product_.left).error > 0;
    const Block all = replayer_.block_in(value, cut, rows);
    const int64_t length = cut.inner[0].size;
    const int64_t stretch = std::max<int64_t>(4 * replayer_.tile() * length / all.numel(), 1);
    const int64_t dim = cut.shared ? summed : 1;
    const at::Tensor zeros =
        at::zeros({all.numel() / depth()}, at::device(value.device).dtype(at::kDouble));
    const Slices slices{zeros, zeros.clone(), zeros.clone()};
    for (int64_t first = 0; first < length; first += stretch) {
      stop_if_interrupted(*how_.step->op);
      const int64_t count = std::min(stretch, length - first);
      const auto some = [&](const at::Tensor& of) {
        return summed == 0 ? of : of.narrow(0, first, count);
      };
      const bool by_truth = bound.error > 0 && from_ == RowErrors::true_values;
      if (by_truth)
        some(slices.error).add_(replayer_.errors_in(input, rows, first, count).sum(dim));
      if (!needs_sizes && (by_truth || bound.error == 0)) continue;
      const at::Tensor given = all.narrowed(0, first, count).read(replayer_.tensor_of(value));
      const at::Tensor sizes =
          given.itemsize() < sizeof(float) ? given.to(at::kFloat).abs_() : given.abs();
      if (needs_sizes) {
        if (input == product_.left || !has_peak()) some(slices.peak).clamp_min_(sizes.amax(dim));
        some(slices.sum).add_(sizes.sum(dim), kRounding);
      }
      if (bound.error > 0 && !by_truth)
        some(slices.error).add_(sizes.le_(bound.small * kRounding).sum(dim), bound.error);
    }
    return slices;
  }

  [[nodiscard]] at::Tensor combine(const Slices& left) const {
    const double of_left = bound_of(product_.left).error;
    const double of_right = bound_of(product_.left + 1).error;
    const at::Tensor errors = left.error.mul(columns_.peak);
    if (of_left > 0) errors.clamp_max_(of_left * columns_.sum).add_(left.error, of_right);
    errors.add_(left.sum.mul(of_right).minimum(left.peak.mul(columns_.error)));
    const double of_bias = product_.bias ? bound_of(*product_.bias).error : 0;
    return errors.mul_(std::abs(product_.alpha)).add_(of_bias * std::abs(product_.beta));
  }

  const ShadowTaint::DeferredReplay& how_;
  const DenseReplayer& replayer_;
  const Split& split_;
  const Split::Product& product_;
  RowErrors from_;
  int64_t group_ = -1;
  Columns columns_;
};

}  // namespace

std::vector<int64_t> places_in(const at::Tensor& flags) {
  const at::Tensor places = flags.nonzero().cpu().contiguous();
  const auto* const first = places.const_data_ptr<int64_t>();
  return {first, first + places.numel()};
}

void for_each_tile(const DenseReplayer& replayer, std::span<const int64_t> parts,
                   c10::function_ref<void(const Selection&)> fn) {
  const int64_t group = replayer.split().group;
  while (!parts.empty()) {
    const int64_t first = parts[0] / group * group;
    const int64_t count = std::min(std::ranges::lower_bound(parts, first + group) - parts.begin(),
                                   replayer.tile_at(first));
    fn(Selection::of(parts.first(count)));
    parts = parts.subspan(count);
  }
}

void tighten(const at::Tensor& errors, const at::Tensor& enough, RowErrors from,
             const ShadowTaint::DeferredReplay& how, const DenseReplayer& replayer) {
  constexpr int64_t kFewRows = 24;
  constexpr int64_t kShort = 256;
  std::vector<int64_t> rows = places_in(errors.gt(enough));
  const Split& split = replayer.split();
  // To measure a weight costs as much as to replay a few rows, or to get the true values of as many
  // rows as a quarter of its columns.
  const int64_t few =
      std::max(kFewRows, from == RowErrors::bound ? split.output.inner_size() / 4 : 0);
  const bool many = std::ssize(rows) > few * split.parts / split.group;
  // Rows that follow one another are read as a view, and others are gathered.
  if (!rows.empty() && rows.back() - rows.front() < 2 * std::ssize(rows) &&
      split.inputs[split.product.value().left].inner_size() < kShort) {
    rows.resize(rows.back() - rows.front() + 1);
    std::iota(rows.begin(), rows.end(), rows.front());
  }
  RowBounds bounds(how, replayer, from);
  int64_t* next = rows.data();
  for_each_tile(replayer, rows, [&](const Selection& some) {
    const at::Tensor places =
        at::from_blob(std::exchange(next, next + some.count), {some.count}, at::kLong)
            .to(errors.device());
    // Inf or NaN in an operand leaves the bound as it was.
    errors.put_(places, bounds.of(some, enough.take(places), many).fmin(errors.take(places)));
  });
}

}  // namespace halfwatch::detail
