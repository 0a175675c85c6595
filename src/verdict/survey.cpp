#include "verdict/survey.h"

#include <ATen/TensorOperators.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/full_like.h>

#include "scan/tensor.h"
#include "shadow/each.h"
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

/// For a formula. Inf and NaN stay.
auto unless_negligible(const auto& error, const auto& truth) {
  return where(error - abs(truth) * kNegligible <= 0.0, 0.0, error);
}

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
  Surveyor(const Deferred& how, DenseReplayer& replayer, Survey& survey, bool needs_marks)
      : how_(how),
        signs_(how.signs),
        output_(how.step->outputs[how.output]),
        replayer_(replayer),
        survey_(survey),
        own_(own_bound(signs_)),
        follows_non_finite_(signs_.non_finite || reads_non_finite(how)),
        needs_marks_(needs_marks && survey.marks) {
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
    for (int64_t begin = 0; survey_.marks && unordered_.defined() && begin < output_.numel;
         begin += replayer_.tile()) {
      const at::Tensor codes = unordered_.slice(0, begin, begin + replayer_.tile());
      if (!survey_.marks->add(begin, codes, unordered_slack_)) survey_.marks.reset();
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
    at::Tensor wide{};   // for the operands that the op had, once it is asked for
    at::Tensor peaks{};  // of each element's row, likewise
    at::Tensor error{};  // finite; in the end 0 for each element that is sound
  };

  const RowSizes& rows() {
    if (!rows_) rows_ = row_sizes(replayer_.tensor_of(output_));
    return *rows_;
  }

  /// They broadcast to the tile.
  const at::Tensor& row_peaks(Tile& tile) {
    if (tile.peaks.defined()) return tile.peaks;
    const Selection& parts = tile.parts;
    const Axes& inner = replayer_.split().output.inner;
    const bool by_row = inner.size() == 1 && inner[0].dim + 1 == output_.rank();
    if (!rows_ && by_row && !has_non_finite(output_))
      return tile.peaks = tile.actual.abs().amax(1, /*keepdim=*/true);
    const at::IntArrayRef shape(output_.shape);
    auto strides = c10::contiguous_strides(shape.slice(0, std::max<size_t>(shape.size(), 1) - 1));
    strides.push_back(0);
    const Cut cut{replayer_.split().output.parts, by_row ? Axes() : inner};
    return tile.peaks = Block(cut, strides, 0, parts).read(rows().most).reshape({parts.count, -1});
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
      if (!needs_marks_ && elements(errors.gt(enough)) > kManyOff)
        enough.clamp_min_(harmless_ / 2 - own_.error);
      tighten(errors, enough, RowErrors::true_values, how_, replayer_);
    }
    const at::Tensor on_small = errors.add(own_.error).mul_(has_small).nan_to_num_(0, HUGE_VAL);
    const at::Tensor shows = errors.gt(drowned);
    const at::Tensor most = errors.add(own_.error).where(shows, on_small);
    // If many rows are off, there will be no patches, and a bound that leaves some room will do.
    at::Tensor open = most.gt(0);
    const bool keeps_marks =
        needs_marks_ || (survey_.marks && how_.step->backward &&
                         2 * elements(shows) > output_.numel && output_.numel <= kManyOff);
    if (!keeps_marks && elements(open) > few_) {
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
      survey_.marks.reset();
    }
    if (!needs_marks_ && elements(open) <= few_) survey_.marks.reset();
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
    if (follows_non_finite_ && std::isinf(tile.actual.abs().amin().item<double>())) {
      survey_.bound = {HUGE_VAL, HUGE_VAL};
      survey_.most = std::max(survey_.most, Harm::as_result);
      survey_.all.reset();
      survey_.marks.reset();
      return note_worst(worst_[1], parts, truth.values.abs().add_(1)) && worst_[1].first < kEndless;
    }
    const at::Tensor slack = truth.slack.defined() ? truth.slack : tile.actual.new_zeros({});
    tile.error = each(
        [](const auto& actual, const auto& truth, const auto& slack) {
          return unless_negligible(abs(truth - actual) + slack, truth);
        },
        tile.actual, truth.values, slack);
    double most = largest(tile.error);
    const bool finite = std::isfinite(most);
    if (!finite && !make_finite(tile)) return false;
    if (most == 0) return true;
    const bool bounded = how_.carried && !follows_non_finite_;
    most = drop_unlikely(tile, bounded ? Bound{how_.carried->error + own_.error,
                                               std::max(how_.carried->small, own_.small)}
                                       : Bound{HUGE_VAL, HUGE_VAL});
    // An error that may come to matter is not to be made larger by the op's own rounding.
    if (finite && !how_.candidates.empty() && rounds_inside_ && most > kNegligible * harmless_) {
      const auto brought = [own = own_](const auto& error, const auto& actual, const auto& wide,
                                        const auto& truth, const auto& slack) {
        const auto off_by = abs(wide - truth) + slack;
        const auto with_own = where(abs(actual) <= own.small, off_by + own.error, off_by);
        return unless_negligible(where(with_own != with_own, kEndless, at_most(error, with_own)),
                                 truth);
      };
      tile.error = each(brought, tile.error, tile.actual, wide(tile), truth.values, slack);
      most = drop_unlikely(tile, {HUGE_VAL, HUGE_VAL});
    }
    if (most == 0) return true;
    const double small = largest(each(
        [](const auto& error, const auto& actual) { return where(error > 0.0, abs(actual), 0.0); },
        tile.error, tile.actual));
    if (survey_.marks && most > survey_.bound.error) {
      const at::Tensor place = tile.error.argmax();
      survey_.furthest = {offsets(parts).take(place).item<int64_t>(),
                          tile.actual.take(place).item<double>()};
    }
    survey_.bound = {std::max(survey_.bound.error, most < kEndless ? most : HUGE_VAL),
                     std::max(survey_.bound.small, small < kEndless ? small : HUGE_VAL)};
    note_places(tile);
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
    tile.error = off;
    note_places(tile);
    note_worst(worst_[0], tile.parts, off);
  }

  /// Returns false if an Inf or NaN that is followed is one in fp64 too.
  [[nodiscard]] bool make_finite(const Tile& tile) const {
    const at::Tensor& truth = tile.truth.values;
    if (!follows_non_finite_ || !std::isfinite(largest(truth.abs()))) {
      const at::Tensor shows = tile.actual.isfinite().logical_not_();
      if (follows_non_finite_ &&
          truth.isfinite().logical_not_().logical_and_(shows).any().item<bool>())
        return false;
      if (!follows_non_finite_) tile.error.masked_fill_(shows, 0);
    }
    tile.error.nan_to_num_(kEndless, kEndless);
    return true;
  }

  /// Drops what is beyond a bound that is known to hold, and what its row drowns: in a weighted
  /// sum, a small element is no more exact than the others. Returns the largest error that is left.
  double drop_unlikely(Tile& tile, Bound bound) {
    const auto left = [bound, own = own_.small](const auto& given, const auto& actual,
                                                const auto& peak) {
      const auto error = at_most(given, bound.error);
      const auto size = abs(actual);
      return where((size > bound.small) | ((size > own) & (error <= peak * kNegligible)), 0.0,
                   error);
    };
    if (signs_.mixes || std::isfinite(std::min(bound.error, bound.small))) {
      tile.error = each(left, tile.error, tile.actual,
                        signs_.mixes ? row_peaks(tile) : tile.actual.new_zeros({}));
    }
    return largest(tile.error);
  }

  void note_places(Tile& tile) {
    auto& all = survey_.all;
    if (tile.truth.slack.defined()) all.reset();
    if (survey_.marks && !note_marks(tile)) survey_.marks.reset();
    if (all && std::ssize(all->offsets) + tile.error.sign().sum().item<int64_t>() > few_)
      all.reset();
    if (!all) return;
    const at::Tensor places = tile.error.flatten().nonzero().flatten();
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
    append(all->row_peaks, row_peaks(tile).expand_as(tile.actual).take(places));
  }

  [[nodiscard]] bool note_marks(const Tile& tile) {
    const Estimate& truth = tile.truth;
    const at::Tensor codes = Marks::encode(tile.error, truth.values, tile.actual);
    const double slack = truth.slack.defined() ? largest(tile.error.sign().mul_(truth.slack)) : 0;
    const Selection& parts = tile.parts;
    if (!replayer_.in_memory_order()) {
      if (!unordered_.defined()) unordered_ = codes.new_zeros({output_.numel});
      Block(replayer_.split().output, output_.strides, 0, parts).write(unordered_, 0, codes);
      unordered_slack_ = std::max(unordered_slack_, slack);
      return true;
    }
    if (parts.listed.empty())
      return survey_.marks->add(parts.first * codes.size(1), codes.flatten(), slack);
    for (int64_t i = 0; i < parts.count; ++i) {
      if (!survey_.marks->add(parts.listed[i] * codes.size(1), codes[i], slack)) return false;
    }
    return true;
  }

  void note_harm(Tile& tile, bool finite) {
    at::Tensor true_size = tile.truth.values.abs();
    if (!finite) true_size.nan_to_num_(0, 0);
    if (!finite && follows_non_finite_) {
      const at::Tensor shows = tile.actual.abs().nan_to_num_(kEndless, kEndless).ge_(kEndless);
      if (note_worst(worst_[1], tile.parts, true_size.add(1).mul_(shows)))
        survey_.most = std::max(survey_.most, Harm::as_result);
      if (largest(tile.error.mul_(shows.eq_(0))) <= harmless_) return;
    }
    const at::Tensor wrong = each(
        [harmless = harmless_](const auto& error, const auto& size, const auto& peak) {
          return where(
              (error > harmless) & (error > size * kTolerance) & (error > peak * kTolerance), error,
              0.0);
        },
        tile.error, true_size, row_peaks(tile));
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
  bool needs_marks_;
  bool rounds_inside_ = false;  // by more than the last step of each element
  int64_t few_ = kFewOff;       // so many elements that are off become patches
  double floor_ = 0;
  double harmless_ = 0;  // no smaller error makes an element wrong
  bool decided_ = true;
  std::optional<RowSizes> rows_;
  // The codes for the marks, where the parts do not come in the order of memory.
  at::Tensor unordered_;
  double unordered_slack_ = 0;
  // The size and offset of the worst finite element, and of the worst other one.
  std::array<std::pair<double, int64_t>, 2> worst_{{{-1, 0}, {-1, 0}}};
};

/// Whether statistics alone show that a good share of it may be off.
bool seems_dense(const Stats& stats, bool zeros_count, int64_t one_in) {
  return (non_finite(stats) + (zeros_count ? stats.zeros : 0)) * one_in >=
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

bool is_dense(ShadowTaint& taint, std::optional<Parts>& suspects, int64_t one_in) {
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
  if ((step.op->maps_elements() || !on_host) &&
      (seems_dense(taint.stats, how.signs.flushes, one_in) ||
       std::ranges::any_of(how.operands, is_unbounded)))
    return true;
  // To find the suspects, the tensors would be copied to the host.
  if (!on_host) return std::ranges::any_of(how.operands, is_lazy);
  Replayer replayer = taint.replayer();
  suspects = taint.suspect_parts(replayer);
  const int64_t each = std::max<int64_t>(elements / replayer.parts(), 1);
  const int64_t count = suspects->size();
  return count * each >= least && (each > kDenseShare || count * one_in >= replayer.parts());
}

std::optional<Survey> survey(ShadowTaint& taint, const std::optional<Parts>& suspects,
                             bool with_marks) {
  const Deferred& how = *taint.deferred;
  TrueValues values(taint.budget().bytes);
  DenseReplayer* const replayer = has_one_story(how) ? values.replayer_of(taint) : nullptr;
  if (replayer == nullptr) return std::nullopt;
  const Value& output = how.step->outputs[how.output];
  Survey found;
  const bool deep = std::ranges::any_of(replayer->split().inputs, [&](const Cut& cut) {
    const Split& split = replayer->split();
    return !cut.shared &&
           cut.inner_size() >= kDeepSum * (split.product ? 1 : split.output.inner_size());
  });
  const bool read_often = taint.is_costly_gradient() && output.numel <= kManyOff;
  if ((with_marks || deep || read_often) && output.floating() &&
      (replayer->in_memory_order() || output.numel * 2 <= taint.budget().bytes / 2)) {
    found.marks.emplace(output.numel, taint.budget().patches.room() * 2 / 3, output.device);
  }
  try {
    if (!Surveyor(how, *replayer, found, with_marks).run(suspects)) return std::nullopt;
  } catch (const c10::Error&) {  // the device has no room, or has failed
    return std::nullopt;
  }
  return found;
}

void leave_marks(ShadowTaint& taint, Survey& found) {
  if (!found.marks) return;
  try {
    if (found.furthest && taint.harm == Harm::none && !taint.replayer().runs_whole()) {
      auto [offset, value] = *found.furthest;
      taint.correct({&offset, 1}, {&value, 1});
    }
  } catch (const NoReplay&) {  // NOLINT(*-empty-catch): the bounds' choice of an origin stands
  }
  if (!taint.complete) taint.mark(std::move(*found.marks));
}

}  // namespace halfwatch::detail
