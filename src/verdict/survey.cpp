#include "verdict/survey.h"

#include <ATen/TensorOperators.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/full_like.h>

#include "scan/tensor.h"
#include "shadow/replay.h"
#include "verdict/row_bounds.h"
#include "verdict/true_values.h"

namespace halfwatch::detail {
namespace {

using Deferred = ShadowTaint::DeferredReplay;

/// Stands for an infinite error, which would turn into NaN when it is multiplied by a flag.
constexpr double kEndless = 1e300;
constexpr int64_t kFewOff = int64_t{1} << 15;
constexpr int64_t kWeightsForAPatch = 128;
constexpr int64_t kManyOff = int64_t{1} << 20;
constexpr int64_t kMillions = int64_t{1} << 22;

/// Whether the op is a matmul with suspects in an operand of at least so many elements.
bool has_suspects_among(const Deferred& how, int64_t elements) {
  return how.step->op->uses_blas() &&
         std::ranges::any_of(how.candidates, [&](const ShadowTaint::Candidate& one) {
           return how.step->inputs[one.input].numel >= elements;
         });
}

double largest(const at::Tensor& tensor) { return tensor.amax().item<double>(); }

bool reads_non_finite(const Deferred& how) {
  return std::ranges::any_of(how.operands, [](const auto& operand) {
    return operand && non_finite(operand->stats) > 0 && std::isinf(operand->bound.error);
  });
}

/// A survey cannot tell the elements of two origins apart, nor a kernel's failure from rounding.
bool has_one_story(const Deferred& how) {
  const Signs& signs = how.signs;
  const Origin* serious = nullptr;
  for (const ShadowTaint::Candidate& candidate : how.candidates) {
    const bool pole = how.step->handling(how.step->inputs[candidate.input]).any(Handling::pole);
    if (signs.non_finite && (pole || !candidate.provenance->minor)) return false;
    if (candidate.provenance->minor) continue;
    const Origin* other = std::exchange(serious, candidate.provenance.origin().get());
    if (other != nullptr && other != serious) return false;
  }
  return !signs.inside && !signs.flushed_scalar && !(signs.mask && signs.non_finite);
}

class Surveyor {
 public:
  Surveyor(const Deferred& how, DenseReplayer& replayer, Survey& survey)
      : how_(how),
        signs_(how.signs),
        output_(how.step->outputs[how.output]),
        replayer_(replayer),
        survey_(survey),
        own_(own_bound(signs_)),
        follows_non_finite_(signs_.non_finite || reads_non_finite(how)) {
    const auto narrowed = [&](const Value& input) { return input.dtype != output_.dtype; };
    rounds_inside_ = !(how.step->op->maps_elements() || replayer.split().product) ||
                     std::ranges::any_of(how.step->float_inputs(), narrowed) ||
                     c10::elementSize(output_.dtype) == 1;
    // Patches spare later ops another reading of the weight.
    if (const auto& product = replayer.split().product)
      few_ = std::max(few_, how.step->inputs[product->left + 1].numel / kWeightsForAPatch);
    if (signs_.format == nullptr) return;
    floor_ = std::max(signs_.floor, error_floor(*signs_.format));
    harmless_ = std::min(floor_, kTolerance * signs_.peak);
  }

  /// Returns false if an Inf or NaN may be one in any precision.
  bool run(const std::optional<Parts>& suspects) {
    const Split& split = replayer_.split();
    const auto visit = [&](const Selection& parts) { decided_ = decided_ && screen(parts); };
    if (split.product && !follows_non_finite_) {
      for_each_tile(replayer_, rows_in_question(), visit);
    } else if (suspects && !split.output.inner.empty() && suspects->count() == split.parts &&
               !split.product) {
      std::vector<int64_t> parts;
      suspects->for_each([&](int64_t part) { parts.push_back(part); });
      for_each_tile(replayer_, parts, visit);
    } else {
      for (int64_t part = 0; part < split.parts; part += replayer_.tile_at(part))
        visit({part, replayer_.tile_at(part)});
    }
    for (const auto& [size, offset] : worst_) {
      if (size >= 0) survey_.worst.push_back(offset);
    }
    return decided_;
  }

 private:
  /// Some parts, each as a row.
  struct Tile {
    const Selection& parts;
    at::Tensor actual;
    Estimate truth;
    at::Tensor wide{};       // for the operands that the op had, once it is asked for
    at::Tensor size{};       // of the actual values
    at::Tensor true_size{};  // finite
    at::Tensor error{};      // finite; in the end 0 for each element that is sound
  };

  const RowSizes& rows() {
    if (!rows_) rows_ = row_sizes(replayer_.tensor_of(output_));
    return *rows_;
  }

  /// For each element.
  at::Tensor row_peaks(const Tile& tile) {
    const Selection& parts = tile.parts;
    const Axes& inner = replayer_.split().output.inner;
    if (!rows_ && inner.size() == 1 && inner[0].dim + 1 == output_.rank() &&
        !has_non_finite(output_))
      return tile.size.amax(1, /*keepdim=*/true).expand_as(tile.size);
    const at::IntArrayRef shape(output_.shape);
    std::vector<int64_t> strides =
        at::detail::defaultStrides(shape.slice(0, std::max<size_t>(shape.size(), 1) - 1));
    strides.push_back(0);
    const Cut& cut = replayer_.split().output;
    return Block(cut, strides, 0, parts).read(rows().most).reshape({parts.count, -1});
  }

  [[nodiscard]] at::Tensor offsets(const Selection& parts) const {
    return Block(replayer_.split().output, output_.strides, 0, parts).offsets(output_.device);
  }

  /// Those of a matmul that a bound for each does not settle. The others add theirs to the survey.
  std::vector<int64_t> rows_in_question() {
    const auto elements = [&](const at::Tensor& rows) {
      return rows.sum().item<int64_t>() * output_.shape.back();
    };
    const at::Tensor has_small = rows().least.le(signs_.coarse);
    const at::Tensor drowned = rows().most.mul(kNegligible).sub_(own_.error);
    const at::Tensor errors = at::full_like(drowned, how_.carried ? how_.carried->error : HUGE_VAL);
    if (how_.carried) {
      const at::Tensor enough = drowned.masked_fill(has_small, 0).clamp_min_(0);
      tighten(errors, enough, RowErrors::bound, how_, replayer_);
      if (!survey_.marks && elements(errors.gt(enough)) > kManyOff)
        enough.clamp_min_(harmless_ / 2 - own_.error);
      tighten(errors, enough, RowErrors::true_values, how_, replayer_);
    }
    const at::Tensor on_small = errors.add(own_.error).mul_(has_small).nan_to_num_(0, HUGE_VAL);
    const at::Tensor shows = errors.gt(drowned);
    const at::Tensor most = errors.add(own_.error).where(shows, on_small);
    // If many rows are off, there will be no patches, and a bound that leaves some room will do.
    at::Tensor open = most.gt(0);
    if (!survey_.marks && elements(open) > few_) {
      open = most.gt(harmless_ / 2);
      if (elements(shows) <= kManyOff) open.logical_or_(shows);
      // In a backward pass, a bound on zeros that are exact would grow with every layer.
      if (how_.step->backward && has_suspects_among(how_, kMillions))
        open.logical_or_(most.gt(0) & ~shows);
    }
    if (const double left = largest(most.masked_fill_(open, 0)); left > 0) {
      const at::Tensor quiet = rows().most.mul(shows).masked_fill_(open, 0);
      survey_.bound = {left, std::max(signs_.coarse, just_above(largest(quiet), *signs_.format))};
      survey_.all.reset();
    }
    return places_in(open);
  }

  bool screen(const Selection& parts) {
    const Block block = replayer_.block_in(output_, replayer_.split().output, parts);
    Tile tile{parts, in_fp64(block.read(replayer_.tensor_of(output_))).reshape({parts.count, -1}),
              replayer_.run(parts)};
    const Estimate& truth = tile.truth;
    if (signs_.format == nullptr) {
      screen_integers(tile);
      return true;
    }
    tile.true_size = truth.values.abs();
    if (follows_non_finite_ && std::isinf(tile.actual.abs().amin().item<double>())) {
      survey_.bound = {HUGE_VAL, HUGE_VAL};
      survey_.most = std::max(survey_.most, Harm::as_result);
      survey_.all.reset();
      survey_.marks.reset();
      return note_worst(worst_[1], parts, tile.true_size.add_(1)) && worst_[1].first < kEndless;
    }
    tile.error = truth.values.sub(tile.actual).abs_();
    if (truth.slack.defined()) tile.error.add_(truth.slack);
    const bool finite = std::isfinite(tile.error.sum().item<double>());
    if (!finite && !make_finite(tile)) return false;
    drop_negligible(tile);
    double most = largest(tile.error);
    if (most == 0) return true;
    tile.size = tile.actual.abs();
    if (!finite) tile.size.nan_to_num_(kEndless, kEndless);
    if (how_.carried && !follows_non_finite_) {
      const double small = std::max(how_.carried->small, own_.small);
      tile.error.clamp_max_(how_.carried->error + own_.error).mul_(tile.size.clone().le_(small));
    }
    drop_drowned(tile);
    // An error that may come to matter is not to be made larger by the op's own rounding.
    if (finite && !how_.candidates.empty() && rounds_inside_ &&
        largest(tile.error) > kNegligible * harmless_) {
      const at::Tensor brought = wide(tile).sub(truth.values).abs_();
      brought.add_(tile.size.clone().le_(own_.small), own_.error);
      tile.error.clamp_max_(truth.slack.defined() ? brought.add_(truth.slack) : brought);
      tile.error.nan_to_num_(kEndless);
      drop_negligible(tile);
      drop_drowned(tile);
    }
    most = largest(tile.error);
    if (most == 0) return true;
    const at::Tensor off = tile.error.sign();
    const double small = largest(tile.size.mul(off));
    survey_.bound = {std::max(survey_.bound.error, most < kEndless ? most : HUGE_VAL),
                     std::max(survey_.bound.small, small < kEndless ? small : HUGE_VAL)};
    note_places(tile, off);
    if (most > harmless_) note_harm(tile, finite);
    return true;
  }

  const at::Tensor& wide(Tile& tile) {
    if (!tile.wide.defined())
      tile.wide =
          how_.candidates.empty() ? tile.truth.values : replayer_.run(tile.parts, false).values;
    return tile.wide;
  }

  void screen_integers(Tile& tile) {
    const Estimate& truth = tile.truth;
    at::Tensor off = truth.values.sub(tile.actual).ne_(0);
    if (largest(off) > 0) off.mul_(wide(tile).sub(truth.values).ne_(0));
    if (truth.slack.defined()) off = off.maximum(truth.slack.sign());
    if (largest(off) == 0) return;
    // A wrong index or condition can change what it chooses by any amount.
    survey_.bound = {HUGE_VAL, HUGE_VAL};
    survey_.most = Harm::as_result;
    note_places(tile, off);
    note_worst(worst_[0], tile.parts, off);
  }

  bool make_finite(const Tile& tile) const {
    const bool true_finite = std::isfinite(largest(tile.true_size));
    if (!follows_non_finite_ || !true_finite) {
      const at::Tensor shows = tile.actual.isfinite().logical_not_();
      if (follows_non_finite_ &&
          tile.true_size.isfinite().logical_not_().logical_and_(shows).any().item<bool>())
        return false;
      if (!follows_non_finite_) tile.error.masked_fill_(shows, 0);
      tile.true_size.nan_to_num_(0, 0);
    }
    tile.error.nan_to_num_(kEndless, kEndless);
    return true;
  }

  static void drop_negligible(const Tile& tile) {
    tile.error.mul_(tile.error.sub(tile.true_size, kNegligible).gt_(0));
  }

  /// In a weighted sum, a small element is no more exact than the others of its row.
  void drop_drowned(const Tile& tile) {
    if (!signs_.mixes) return;
    const at::Tensor peaks = tile.size.clone().gt_(own_.small).mul_(row_peaks(tile));
    tile.error.mul_(tile.error.sub(peaks, kNegligible).gt_(0));
  }

  void note_places(Tile& tile, const at::Tensor& off) {
    auto& all = survey_.all;
    if (all &&
        (tile.truth.slack.defined() || std::ssize(all->offsets) + off.sum().item<int64_t>() > few_))
      all.reset();
    if (survey_.marks && !note_marks(tile, off)) survey_.marks.reset();
    if (!all) return;
    const at::Tensor places = off.flatten().nonzero().flatten();
    const at::Tensor in_storage = offsets(tile.parts).take(places);
    const auto append = [&]<class T>(std::vector<T>& list, const at::Tensor& more) {
      const at::Tensor here = more.cpu();
      list.insert(list.end(), here.const_data_ptr<T>(), here.const_data_ptr<T>() + here.numel());
    };
    append(all->offsets, in_storage);
    if (signs_.format == nullptr) return;
    append(all->actual, tile.actual.take(places));
    append(all->truth, tile.truth.values.take(places));
    // A matmul's own rounding is not worth another reading of its weight.
    const bool as_actual =
        replayer_.split().product && !signs_.flushes && !rounds_inside_ && !follows_non_finite_;
    append(all->wide, (as_actual ? tile.actual : wide(tile)).take(places));
    append(all->row_peaks, row_peaks(tile).take(places));
  }

  [[nodiscard]] bool note_marks(const Tile& tile, const at::Tensor& off) const {
    const Estimate& truth = tile.truth;
    const at::Tensor errors = truth.values.sub(tile.actual).nan_to_num_(0);
    const at::Tensor flags = off.to(at::kBool);
    const double slack = truth.slack.defined() ? largest(truth.slack.mul(off)) : 0;
    const Selection& parts = tile.parts;
    if (parts.listed.empty())
      return survey_.marks->add(parts.first * off.size(1), flags.flatten(), errors, slack);
    for (int64_t i = 0; i < parts.count; ++i) {
      if (!survey_.marks->add(parts.listed[i] * off.size(1), flags[i], errors[i], slack))
        return false;
    }
    return true;
  }

  void note_harm(const Tile& tile, bool finite) {
    if (!finite && follows_non_finite_) {
      const at::Tensor shows = tile.size.clone().ge_(kEndless);
      if (note_worst(worst_[1], tile.parts, tile.true_size.add(1).mul_(shows)))
        survey_.most = std::max(survey_.most, Harm::as_result);
      if (largest(tile.error.mul_(shows.eq_(0))) <= harmless_) return;
    }
    const at::Tensor allowed =
        tile.true_size.maximum(row_peaks(tile)).mul_(kTolerance).clamp_min_(harmless_);
    const at::Tensor wrong = tile.error.sub(allowed).gt_(0).mul_(tile.error);
    if (!note_worst(worst_[0], tile.parts, wrong)) return;
    const bool now = !how_.candidates.empty() && worst_[0].first > floor_;
    survey_.most = std::max(survey_.most, now ? Harm::now : Harm::as_result);
  }

  /// Returns whether any is more than 0.
  bool note_worst(std::pair<double, int64_t>& worst, const Selection& parts,
                  const at::Tensor& sizes) const {
    const double most = largest(sizes);
    if (most > 0 && most > worst.first)
      worst = {most, offsets(parts).take(sizes.argmax()).item<int64_t>()};
    return most > 0;
  }

  const Deferred& how_;
  const Signs& signs_;
  const Value& output_;
  DenseReplayer& replayer_;
  Survey& survey_;
  Bound own_;
  bool follows_non_finite_;
  bool rounds_inside_ = false;  // by more than the last step of each element
  int64_t few_ = kFewOff;       // so many elements that are off become patches
  double floor_ = 0;
  double harmless_ = 0;  // no smaller error makes an element wrong
  bool decided_ = true;
  std::optional<RowSizes> rows_;
  // The size and offset of the worst finite element, and of the worst other one.
  std::array<std::pair<double, int64_t>, 2> worst_{{{-1, 0}, {-1, 0}}};
};

/// Whether statistics alone show that a good share of it may be off.
bool seems_dense(const Stats& stats, bool zeros_count) {
  return (non_finite(stats) + (zeros_count ? stats.zeros : 0)) * kDenseShare >=
         std::max<int64_t>(stats.numel, 1);
}

}  // namespace

bool is_best_surveyed_now(const Deferred& how) {
  const Bound carried = how.carried.value();
  if (!how.step->backward) return carried.small > 0 && has_suspects_among(how, kMillions);
  // One row would take the true values of all of a right operand, and fp32's flushes settle later.
  const bool cheap = !how.operands.back() && carried.error > error_floor(limits(Format::fp32));
  return carried.error > 0 && has_suspects_among(how, cheap ? kDenseFrom : kMillions);
}

bool is_dense(ShadowTaint& taint, std::optional<Parts>& suspects) {
  constexpr int64_t kTermsForAnElement = 256;
  const Deferred& how = *taint.deferred;
  const Step& step = *how.step;
  const Value& output = step.outputs[how.output];
  const int64_t least = taint.budget().dense_from;
  if (!taint.budget().shortcuts || !step.replayable()) return false;
  if (least == 0) return true;
  int64_t elements = output.numel;
  for (const Value& input : step.inputs) elements = std::max(elements, input.numel);
  if (elements < least) return false;
  if (step.op->uses_blas() && how.carried &&
      output.numel * step.inputs.back().numel >= least * kTermsForAnElement)
    return true;
  const auto is_lazy = [](const auto& operand) { return operand && !operand->complete; };
  const auto is_unbounded = [&](const auto& operand) {
    return is_lazy(operand) && std::isinf(operand->bound.error) && !operand->marks;
  };
  const bool on_host = output.device.is_cpu();
  if ((step.op->maps_elements() || !on_host) && (seems_dense(taint.stats, how.signs.flushes) ||
                                                 std::ranges::any_of(how.operands, is_unbounded)))
    return true;
  // To find the suspects, the tensors would be copied to the host.
  if (!on_host) return std::ranges::any_of(how.operands, is_lazy);
  Replayer replayer = taint.replayer();
  suspects = taint.suspect_parts(replayer);
  const int64_t each = std::max<int64_t>(elements / replayer.parts(), 1);
  const int64_t count = suspects->size();
  return count * each >= least && (each > kDenseShare || count * kDenseShare >= replayer.parts());
}

std::optional<Survey> survey(ShadowTaint& taint, const std::optional<Parts>& suspects,
                             bool with_marks) {
  const Deferred& how = *taint.deferred;
  TrueValues values(taint.budget().bytes);
  DenseReplayer* const replayer = has_one_story(how) ? values.replayer_of(taint) : nullptr;
  if (replayer == nullptr) return std::nullopt;
  const Value& output = how.step->outputs[how.output];
  Survey found;
  if (with_marks && replayer->in_memory_order()) {
    found.marks.emplace(output.numel, taint.budget().patches.room() * 2 / 3, output.device);
  }
  try {
    if (!Surveyor(how, *replayer, found).run(suspects)) return std::nullopt;
  } catch (const c10::Error&) {  // the device has no room, or has failed
    return std::nullopt;
  }
  return found;
}

}  // namespace halfwatch::detail
