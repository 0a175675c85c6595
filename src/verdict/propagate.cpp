#include "verdict/propagate.h"

#include <algorithm>

#include "scan/tensor.h"
#include "verdict/disorder.h"
#include "verdict/rework.h"
#include "verdict/survey.h"

namespace halfwatch::detail {
namespace {

using Form = StatsTaint::Form;

/// Memory that the program has lent may be gone once the op has returned. A package's weights
/// last as long as their storages.
bool holds_its_memory(const Step& step) {
  return std::ranges::all_of(step.inputs, [](const Value& input) {
    return input.saved.defined() || input.storage->weight != nullptr || input.owned;
  });
}

/// Whether its Inf or NaN came from outside, and is still in its own place. One in a model's weight
/// is no missing value once it has been computed with.
bool is_data(const Provenance& provenance) {
  return provenance->kind() == Kind::bad_input &&
         provenance.only_copied(
             provenance->operands.at(provenance->diagnosis.operand).weight.empty());
}

/// A fused optimizer is replayed whole, but keeps its weights apart, each with its gradient and
/// state.
bool of_one_weight(const Step& step, const Value& input, const Value& output) {
  return !step.op->is(kStepsOptimizer) || !step.args[input.position].isList() ||
         input.item == output.position % step.args[0].toListRef().size();
}

/// An overflow that has made an output wrong, and may yet be drowned.
bool is_pending(const Provenance& provenance) {
  return provenance->state == Origin::State::pending && provenance->kind() != Kind::underflow;
}

}  // namespace

Propagation::Propagation(const Context& context, Value& output, const TaintedOperands& all)
    : context_(context), step_(context.observed.step), output_(output), stats_(stats_of(output)) {
  std::ranges::copy_if(all, std::back_inserter(operands_), [&](const TaintedOperand& one) {
    return step_.feeds(*one.input, output) && of_one_weight(step_, *one.input, output);
  });
}

Flow Propagation::run(Signs signs) {
  bool shadowed = false;
  const bool finite_operands = std::ranges::all_of(
      operands_, [](const TaintedOperand& one) { return non_finite(one.stats) == 0; });
  for (TaintedOperand& operand : operands_) {
    if (operand.by_stats && !step_.recorded) follow_stats(operand, *operand.by_stats);
    if (step_.op->is(kChecksGradients) && non_finite(operand.stats) == 0)
      operand.shadow = nullptr;  // it was judged as a result
    if (!operand.shadow) continue;
    if (step_.handling(*operand.input).any(Handling::tests) &&
        !(output_.floating() && peak(stats_) >= kAtLimit * signs.format->max))
      clear_expected(operand);
    if (!operand.shadow) continue;
    const ShadowTaint& taint = *operand.shadow;
    if (taint.clipped_for != nullptr && signs.format != nullptr && !signs.clips &&
        signs.format->max == taint.clipped_for->max) {
      open_clipped(operand);
    } else if (taint.clipped_for != nullptr &&
               std::ranges::any_of(operands_, [](const TaintedOperand& one) {
                 return one.shadow && one.shadow->clipped_for == nullptr;
               })) {
      operand.shadow = nullptr;  // one taint cannot hold both
      continue;
    }
    Provenance fault;
    bool others = false;
    for (const Source& source : operand.sources) {
      const Provenance& one = source.provenance;
      const bool worse =
          is_pending(one) && non_finite(stats_) > 0 && !output_.mask && finite_operands;
      const bool expired =
          one->state == Origin::State::pending && source.harm > Harm::none &&
          step_.index > std::max(one->diagnosis.ending.index, taint.wrong_since) + kLongestPending;
      if (worse || expired) context_.say(one, Fault{});
      const bool closed = worse || expired || one->closed();
      if (closed) fault = one;
      others |= !closed && (!one->minor || source.harm > Harm::none);
    }
    if (fault && !others) {  // all that matters now is not to blame its consequences on others
      follow_stats(operand, {{fault, taint.stats}, Form::zeros});
      operand.shadow = nullptr;
    }
    shadowed |= operand.shadow != nullptr;
  }
  // Nothing is left to tell apart in what is all NaN.
  if (flow_.by_stats && flow_.by_stats->provenance->closed() && stats_.nan == stats_.numel) {
    for (const TaintedOperand& operand : operands_) {
      for (const Source& source : operand.sources)
        context_.say(source.provenance, Merged{flow_.by_stats->provenance.origin()});
    }
    return flow_;
  }

  if (signs.impossible_draw) {
    context_.say(context_.open(nullptr, {.cause = Cause::impossible_draw,
                                         .format = &limits(step_.inputs[0].dtype)}),
                 Fault{ending(Effect::in_result, Evidence::statistics, nullptr)});
  }
  if (signs.masks_below && !flow_.by_stats) open_mask();
  signs.non_finite |= signs.pole && shadowed;
  if (signs.pole && !shadowed) open_singular(/*replayed=*/true);
  if (signs.need_replay() || signs.flushes || shadowed) follow_shadow(signs);
  if (flow_.by_stats && flow_.by_stats->form != Form::unknown && stats_.nan == 0)
    output_.mask = true;

  // Nothing sound is left to select, so there is no need to wait for the end of the run.
  const Taint* taint =
      flow_.by_stats ? static_cast<Taint*>(flow_.by_stats.get()) : flow_.shadow.get();
  if (taint != nullptr && stats_.nan == stats_.numel && stats_.nan > 0 && step_.op->is(kMixes))
    context_.say(taint->provenance,
                 Fault{ending(Effect::all_nan, taint->provenance->basis, &step_, stats_)});
  return flow_;
}

/// The program expects an infinity from outside if it tests for one, or names its stand-in.
void Propagation::clear_expected(TaintedOperand& operand) const {
  Sources others;
  for (const Source& source : operand.sources) {
    if (!is_data(source.provenance)) others.push_back(source);
  }
  if (std::ranges::any_of(others, &Source::non_finite)) return;
  for (const Source& source : operand.sources) {
    if (count_of(source, others) > 0) continue;
    operand.expected = true;
    context_.say(source.provenance,
                 cleared(Proof::assumed(Assumption::missing_value), Effect::missing_value, &step_));
  }
  operand.sources = std::move(others);
  if (operand.sources.empty()) operand.shadow = nullptr;
}

void Propagation::pass_on(StatsTaint taint, const Stats& blamed) {
  const auto rank = [](const StatsTaint& one, const Stats& stats) {
    const auto [harm, earliness] = blame_priority(one.provenance, stats);
    return std::tuple(harm, one.form == Form::unknown, earliness);
  };
  const std::shared_ptr<StatsTaint> other = flow_.by_stats;
  const bool wins = !other || rank(taint, blamed) > rank(*other, blamed_);
  if (other && other->provenance.origin() != taint.provenance.origin()) {
    context_.say(wins ? other->provenance : taint.provenance,
                 Merged{(wins ? taint.provenance : other->provenance).origin()});
    taint.masked = other->masked = taint.masked && other->masked;
  }
  if (!wins) return;
  context_.say(taint.provenance, Carry{});
  taint.stats = stats_;
  taint.use = Use::unread;
  flow_.by_stats = std::make_shared<StatsTaint>(std::move(taint));
  blamed_ = blamed;
}

void Propagation::follow_stats(const TaintedOperand& operand, StatsTaint taint) {
  const Handling handling = step_.handling(*operand.input);
  const Provenance provenance = taint.provenance;
  if (!provenance->closed() && taint.form != Form::zeros) {
    if (taint.form == Form::mask && output_.floating() &&
        (non_finite(stats_) > 0 || step_.op->formula != nullptr))
      taint.scale =
          std::min(taint.scale, ObservedCall(context_.observed, output_).result().mask_scale);
    auto is =
        rule_on(taint,
                {handling, operand.stats, output_.floating() ? &stats_ : nullptr,
                 output_.dtype == at::kBool, output_.floating() ? limits(output_.dtype).max : 0,
                 provenance->kind(), is_data(provenance)},
                &step_);
    taint.provenance = provenance.through(step_);
    if (std::holds_alternative<Carry>(is)) {
      if (taint.form == Form::mask && !only_neg_inf(stats_)) taint.form = Form::unknown;
      return pass_on(taint, operand.stats);
    }
    const bool fault = std::holds_alternative<Fault>(is);
    context_.say(fault ? taint.provenance : provenance, std::move(is));
    if (!fault) return;
  }
  // What a fault leaves behind.
  const auto has_pole = [](const Parameter& one) { return one.handling.any(Handling::pole); };
  const bool divides = std::ranges::any_of(step_.op->parameters, has_pole);
  if (non_finite(stats_) > 0
          ? non_finite(operand.stats) > 0 || divides
          : stats_.zeros > 0 &&
                (divides || handling.any(Handling::shows | Handling::copies | Handling::skips)))
    pass_on({{provenance}, non_finite(stats_) > 0 ? Form::unknown : Form::zeros}, operand.stats);
}

/// What a clamp has cut off becomes an overflow at the cast that it was meant for.
void Propagation::open_clipped(TaintedOperand& operand) const {
  const Origin& clamp = *operand.sources[0].provenance.origin();
  Diagnosis diagnosis{.cause = Cause::overflow, .value = 0, .clipped_by = clamp.record.op->name};
  for (const Source& source : operand.sources)
    diagnosis.value = std::max(diagnosis.value, source.sample.size);
  operand.sources = {{context_.open(&output_, std::move(diagnosis))}};
  operand.sources[0].provenance->basis = Evidence::replay;
}

void Propagation::open_mask() {
  // The largest usual mask that the op leaves in range.
  const ObservedCall call(context_.observed, output_);
  double given = 0;
  for (size_t i = 0; i < step_.inputs.size(); ++i) given = std::max(given, call.range(i).mask_peak);
  const Range range = call.result();
  const double growth = given > 0 ? range.mask_peak / given : 1;
  double constant = kUsualMask;
  while (constant >= 1 && growth * constant + range.peak() > limits(output_.dtype).max)
    constant /= 10;
  const bool outweighs = growth * constant > 2 * range.peak() + kRoundedMask;
  const Provenance provenance = context_.open(
      &output_, {.cause = Cause::mask_overflow, .tried = {.constant = outweighs ? -constant : 0}});
  provenance->basis = Evidence::mask;
  // Beside scores as large as itself, only finfo.min is surely a mask.
  const bool masked =
      range.peak() < kMaskMagnitude || given >= kAtLimit * limits(output_.dtype).max;
  pass_on({{provenance}, Form::mask, masked}, stats_);
}

/// `taint` has the replay that found it, if one did.
void Propagation::open_singular(bool replayed, const ShadowTaint* taint) {
  const Place* inside = nullptr;
  std::optional<Replayer> replayer;
  if (taint != nullptr) {
    inside =
        replayer.emplace(taint->replayer()).origin_of(taint->singular_at.offset, [&](double value) {
          return taint->singular.nan > 0 ? std::isnan(value) : std::isinf(value);
        });
  }
  const Cause cause = classify_singularity(
      context_.observed, inside != nullptr ? *inside->op : *step_.op, output_, replayed);
  const Provenance provenance = context_.open(&output_, {.cause = cause});
  provenance->place_at(inside, step_);
  if (replayed) provenance->basis = Evidence::replay;
  if (replayer && cause != Cause::domain && cause != Cause::pole)
    provenance->diagnosis.tried.constant =
        try_finite_mask(*replayer, step_, output_, taint->singular_at.part);
  const bool masked = cause == Cause::pole && step_.inputs.size() == 1 &&
                      step_.inputs[0].storage->lineage.masked_zeros;
  pass_on({{provenance},
           provenance->kind() == Kind::nan && replayed ? Form::pole : Form::unknown,
           masked},
          stats_);
}

void Propagation::follow_shadow(Signs signs) {
  const auto taint = std::make_shared<ShadowTaint>(context_.budget, output_.dtype, stats_);
  auto& deferred = taint->deferred.emplace(&step_, &output_ - step_.outputs.data(), signs);
  deferred.operands.resize(step_.inputs.size());
  taint->scale = signs.scale;
  taint->wrong_since = step_.index;
  taint->clipped_for = signs.clips ? signs.format : nullptr;
  bool all_known = true;
  for (const TaintedOperand& operand : operands_) {
    if (!operand.shadow) continue;
    const ShadowTaint& given = *operand.shadow;
    taint->add_operand(operand.input - step_.inputs.data(), operand.shadow, operand.sources);
    if (operand.expected) deferred.expected.push_back(operand.input - step_.inputs.data());
    all_known &= given.complete || given.stand_in != 0;
    deferred.signs.floor =
        std::max(deferred.signs.floor, error_floor(*given.provenance->diagnosis.format));
    const bool reduces = step_.inputs.size() == 1 && output_.numel <= operand.input->numel &&
                         !step_.op->maps_elements();
    if (reduces || step_.handling(*operand.input).any(Handling::copies) ||
        (step_.backward && step_.op->is(kAdds)))
      taint->scale = std::max(taint->scale, given.scale);
    if (reduces && step_.backward)
      taint->scale = std::max(taint->scale, largest_cancelled(*operand.input));
    if (given.clipped_for != nullptr && signs.format != nullptr &&
        signs.format->max != given.clipped_for->max)
      taint->clipped_for = given.clipped_for;
    if (given.clipped_for == nullptr) taint->clipped_for = nullptr;
  }
  deferred.signs.peak = std::max(signs.peak, taint->scale);
  bool spent = false;  // whether its replay has nothing more to give
  try {
    if (signs.non_finite) locate_non_finite(*taint);
    // Without shortcuts, a bound serves only where there are no true values to be had.
    const bool replays_all = !context_.budget.shortcuts && step_.replayable() && all_known;
    const bool now_or_never = (!holds_its_memory(step_) || taint->depth >= kLongestWait / 2) &&
                              !step_.recorded && step_.replayable();
    if (!replays_all && can_defer_unbounded(*taint)) {
      // Such values mostly live on to the result, and then their true values are never needed.
      taint->provenance = taint->inherited().through(step_);
      if (non_finite(stats_) > 0 || !taint->provenance->diagnosis.tried.stretch)
        taint->replay_a_sample();
      taint->harm = Harm::as_result;
    } else if (holds_its_memory(step_) && mark_disorder(*taint)) {
      // Mostly only the head of a ranking is used, and then its true order is never needed.
      taint->provenance = taint->inherited().through(step_);
      taint->harm = Harm::as_result;
    } else if (replays_all || deferred.signs.need_replay() || !settle_by_bound(*taint) ||
               (now_or_never && taint->bound.error > 0)) {
      settle_by_replay(*taint, /*for_good=*/now_or_never);
      spent = now_or_never && taint->marks && taint->marks->exact();
    }
  } catch (const NoReplay& failure) {
    // A bound that is too loose for some rows may be enough for the ops that follow.
    const double error = deferred.carried.value_or(Bound()).error;
    const Unknown why{failure.op != nullptr ? failure.op : step_.op, failure.why};
    if (error == 0 || step_.recorded ||
        error > std::max(kTolerance * signs.peak, deferred.signs.floor))
      return do_without_replay(deferred.signs, why);
    adopt_bound(*taint);
    taint->doubt = why;
  }
  settle_sources(*taint);
  if (taint->bound.error == 0) return;
  if (spent || taint->complete || step_.recorded ||
      (taint->surveyed && taint->depth >= kMostReworked))
    taint->deferred.reset();
  flow_.shadow = taint;
}

/// The largest term of a sum in which terms cancel, and else 0. A gradient that is zero in theory,
/// as that of attention's key bias is, has no size of its own to be judged against.
double Propagation::largest_cancelled(const Value& terms) const {
  if (!terms.floating() || terms.numel <= output_.numel) return 0;
  const Range sum = ObservedCall(context_.observed, output_).result();
  const double term = sum.peak() * static_cast<double>(output_.numel) / terms.numel;
  return sum.cancels && std::isfinite(term) ? term : 0;
}

/// An old Inf or NaN explains a new one only in a part that reads it, and only if it spoils all of
/// that part.
void Propagation::locate_non_finite(ShadowTaint& taint) const {
  auto& deferred = *taint.deferred;
  if (!context_.budget.shortcuts || operands_.empty()) return;
  std::optional<Replayer> replayer;
  for (const TaintedOperand& operand : operands_) {
    const bool shows = step_.handling(*operand.input).any(Handling::shows);
    if (non_finite(operand.stats) == 0) continue;
    if (shows && non_finite(operand.stats) == operand.stats.numel) {
      deferred.signs.non_finite = false;
      return;
    }
    if (!replayer) replayer.emplace(taint.replayer());
    const size_t input = operand.input - step_.inputs.data();
    if (!replayer->has_own_share(input, /*one_element=*/!shows)) continue;
    if (!deferred.unexplained)
      deferred.unexplained = replayer->in_output(Magnitudes::from(HUGE_VAL));
    Parts others = replayer->in_input(input, Magnitudes::from(HUGE_VAL));
    others.invert();
    *deferred.unexplained &= others;
  }
  deferred.signs.non_finite = !deferred.unexplained || !deferred.unexplained->empty();
}

/// Whether the true values would be costly, and the op cannot make them harmless: an operand's Inf
/// or NaN has become many, or an operand is wrong.
bool Propagation::can_defer_unbounded(const ShadowTaint& taint) const {
  const Signs& signs = taint.deferred->signs;
  if (!holds_its_memory(step_) || step_.recorded || signs.need_replay()) return false;
  // One trail cannot stand for two origins.
  const Origin* only = nullptr;
  for (const ShadowTaint::Candidate& candidate : taint.deferred->candidates) {
    if (candidate.provenance->minor || candidate.provenance->closed()) continue;
    const Origin* other = std::exchange(only, candidate.provenance.origin().get());
    if (other != nullptr && other != only) return false;
  }
  const bool many =
      signs.mixes || (stats_.numel > kSmallTensor && share(stats_.nan, stats_) > kFewNan);
  bool spreads = false;
  bool costly = false;
  for (const TaintedOperand& operand : operands_) {
    if (!operand.shadow) continue;
    const ShadowTaint& given = *operand.shadow;
    const bool dense = (signs.mixes || !given.complete) && non_finite(stats_) >= kDenseFrom &&
                       non_finite(stats_) * kDenseShare >= stats_.numel;
    spreads |= non_finite(given.stats) > 0 && std::isinf(given.bound.error) &&
               ((stats_.nan > 0 && many) || dense);
    if (!is_pending(given.provenance) || given.harm == Harm::none) continue;
    if (step_.op->is(kAdds) && peak(given.stats) <= kTolerance * signs.peak) return false;
    costly |= signs.mixes || !given.complete;
  }
  return spreads || (costly && taint.depth < kLongestWait / 2);
}

/// Returns whether a bound shows that no element is wrong. The taint then has that bound.
bool Propagation::settle_by_bound(ShadowTaint& taint) {
  auto& deferred = *taint.deferred;
  const Signs& signs = deferred.signs;
  const auto rows_reach = [&](double least) {
    return context_.observed.rows_reach(output_, least);
  };
  Bound carried;
  if (!deferred.candidates.empty() && !picks_no_marks(taint)) {
    ObservedCall call(context_.observed, output_);
    for (const auto& operand : deferred.operands) {
      const Bound bound = operand ? operand->bound : Bound();
      if (std::isinf(bound.error)) return false;
      call.errors.push_back({bound.error, bound.small, operand ? operand->count() : 0});
    }
    const Range range = call.result();
    if (output_.floating() ? !std::isfinite(range.error) : range.error != 0) return false;
    if (range.error > 0) carried = {range.error, largest_off(range, *signs.format)};
  }
  if (!(stats_.min_abs <= carried.small)) carried.small = 0;
  deferred.carried = carried;
  // A survey will look at each row anyway.
  if (step_.backward && stats_.zeros > 0 && is_best_surveyed_now(deferred)) return false;
  if (signs.mixes && carried.small > 0) {  // a larger element of its row drowns the error
    const double quiet = context_.observed.largest_in_rows_below(output_, carried.small);
    carried.small = std::min(carried.small, just_above(quiet, *signs.format));
  }
  if (carried.small == 0 && stats_.zeros == 0) carried.error = 0;
  deferred.carried = carried;
  const bool has_many_zeros = stats_.zeros > kDenseFrom && step_.op->is(kAdds);
  if (is_best_surveyed_now(deferred)) return false;
  if (carried.error > 0 && step_.op->is(kAdds | kReplaces) && !signs.flushes &&
      step_.replayable() && !has_many_zeros && has_operands(step_) &&
      intact(step_, output_).defined()) {
    // Most flushed values end here, added to something larger, and a look at the places shows that.
    Replayer replayer = taint.replayer();
    if (taint.suspect_parts(replayer).empty()) deferred.carried = Bound();
  }
  const double error = deferred.carried->error + own_bound(signs).error;
  const bool small =
      error == 0 ||
      Proof::by_bound(error, std::min(std::max(signs.floor, error_floor(*signs.format)),
                                      kTolerance * signs.peak));
  if (!small && !rows_reach(error / kTolerance)) return false;
  adopt_bound(taint);
  return true;
}

/// Unless it has been `measured`, it is the sum of what the operands bring and the op's own.
void Propagation::adopt_bound(ShadowTaint& taint, std::optional<Bound> measured) {
  const Signs& signs = taint.deferred->signs;
  const Bound carried = measured ? *measured : taint.deferred->carried.value();
  const Bound own = own_bound(signs);
  taint.bound =
      measured.value_or(Bound{carried.error + own.error, std::max(carried.small, own.small)});
  taint.harm = Harm::none;
  const bool inherits =
      !taint.deferred->candidates.empty() && carried.error > 0 &&
      (carried.error > (measured ? 1 : kNegligible) * own.error || !taint.inherited()->minor);
  Provenance& flushed = taint.sources[ShadowTaint::kFlushed].provenance;
  if (signs.flushes || (!inherits && taint.bound.error > 0))
    flushed = open_own(signs, ShadowTaint::kFlushed, nullptr);
  taint.provenance = inherits ? taint.inherited().through(step_) : flushed;
  if (flushed)
    context_.say(flushed, cleared(Proof::by_bound(taint.harm).value(), Effect::agrees, &step_));
}

/// `found` is what a replay has shown, if one has run.
Provenance Propagation::open_own(const Signs& signs, ShadowTaint::Own which,
                                 const Source* found) const {
  const Limits& format = *signs.format;
  double scalar = which == ShadowTaint::kFlushed ? signs.flushed_scalar.value_or(0) : 0;
  // An epsilon that vanishes inside the op leaves a division by zero, not a large result.
  if (which == ShadowTaint::kOverflowed && found->non_finite && found->sample.size <= format.max &&
      c10::elementSize(output_.dtype) > 1) {
    for (const double x : step_.scalars()) {
      if (x != 0 && std::abs(x) <= format.min_subnormal / 2) scalar = x;
    }
  }
  if (scalar != 0)
    return context_.open(&output_, {.cause = Cause::flushed_scalar, .value = scalar});
  if (which == ShadowTaint::kFlushed &&
      (found == nullptr || !all_zero(stats_) || signs.scale > 0)) {
    Diagnosis flush{.cause = Cause::flush};
    flush.subnormal = stats_.zeros == 0;
    return context_.origins.describe(step_, &output_, flush, /*minor=*/true);
  }
  const Cause cause = which == ShadowTaint::kFlushed           ? Cause::flush
                      : found->collapsed && !found->non_finite ? Cause::collapse
                                                               : Cause::overflow;
  const Diagnosis diagnosis{.cause = cause, .format = &format};
  return signs.clips ? context_.origins.describe(step_, &output_, diagnosis, /*minor=*/true)
                     : context_.open(&output_, diagnosis);
}

/// Returns whether that was enough. The taint then has a measured bound, and patches only for the
/// elements that seemed worst.
bool Propagation::settle_by_survey(ShadowTaint& taint, const std::optional<Parts>& suspects,
                                   bool for_good) {
  auto& deferred = *taint.deferred;
  int64_t bytes = 0;
  for (const Value& input : step_.inputs) bytes += input.numel * c10::elementSize(input.dtype);
  // If the operands are too large to keep, there will be no second replay.
  const bool too_large =
      bytes > context_.budget.patches.room() && (step_.backward || step_.differentiated);
  std::optional<Survey> found = survey(taint, suspects, /*with_marks=*/for_good || too_large);
  if (!found ||
      (for_good && !(found->marks && found->marks->exact() && std::isfinite(found->bound.error))))
    return false;
  const auto open = [&](ShadowTaint::Own which, const Source& source) {
    return open_own(deferred.signs, which, &source);
  };
  taint.measured = std::isfinite(found->bound.error);
  if (taint.measured) deferred.carried = found->bound;
  const bool few = found->all && !found->all->offsets.empty();
  // Only a replay by parts tells which of several operands is to blame, or which flush before them.
  const bool adopts = deferred.candidates.size() <= 1 && output_.floating() &&
                      (found->most == Harm::none || non_finite(stats_) > 0);
  if (few && (adopts || found->most > Harm::none)) {
    adopts ? taint.adopt(*found->all, open)
           : taint.replay_at(found->all->offsets, /*all=*/true, open);
    return true;
  }
  if (!taint.measured) found->marks.reset();
  if (found->most == Harm::none) {
    if (found->bound.error == 0) deferred.signs.flushes = false;
    adopt_bound(taint, found->bound);
    leave_marks(taint, *found);
    return true;
  }
  // Its replay would now be dropped, so its true values last only as patches or as marks.
  if (taint.depth >= kMostReworked) {
    if (output_.numel * Patches::kBytes <= context_.budget.patches.room() / 2) return false;
    if (!found->marks && taint.measured) {
      if (std::optional<Survey> again = survey(taint, suspects, /*with_marks=*/true))
        found->marks = std::move(again->marks);
    }
  }
  taint.replay_at(found->worst, /*all=*/false, open);
  if (taint.harm < found->most) return false;
  taint.bound = found->bound;
  taint.surveyed = true;
  leave_marks(taint, *found);
  return true;
}

/// `for_good` if it cannot be put off, so that it must leave patches or marks.
void Propagation::settle_by_replay(ShadowTaint& taint, bool for_good) {
  const Signs& signs = taint.deferred->signs;
  if (step_.backward) work_out_sparse_operands(taint);
  work_out_overdue(taint);
  std::optional<Parts> suspects;
  bool dense = is_dense(taint, suspects);
  // Of a forward matmul, a survey reads only the rows that need it.
  if (dense && !step_.op->uses_blas() && work_out_sparse_operands(taint))
    dense = is_dense(taint, suspects = std::nullopt);
  try {
    if (!dense || !settle_by_survey(taint, suspects, for_good)) {
      taint.replay_all([&](ShadowTaint::Own which,
                           const Source& found) { return open_own(signs, which, &found); },
                       std::move(suspects));
    }
  } catch (const NoReplay& failure) {
    // A survey can do without true values where their bound is enough.
    if ((dense && !for_good) || failure.why == Obstacle::interrupted ||
        !settle_by_survey(taint, {}, false))
      throw;
  }
  const Stats& singular = taint.singular;
  const bool masks =
      output_.mask && singular.nan == 0 &&
      (singular.pos_inf == 0 || !ObservedCall(context_.observed, output_).result().pole);
  if (non_finite(singular) > 0 && !masks && !step_.recorded &&
      (!flow_.by_stats || singular.numel > 0))
    open_singular(/*replayed=*/true, &taint);
}

/// Says how each origin stands that has reached the op or has arisen in it.
void Propagation::settle_sources(const ShadowTaint& taint) const {
  const Sources held = taint.bound.error == 0 ? Sources() : taint.sources_in(nullptr);
  const auto proof_for = [&](const Provenance& provenance, Harm harm) {
    const bool replayed =
        (taint.surveyed || taint.measured) && provenance->basis == Evidence::replay;
    return replayed ? Proof::by_replay(harm) : Proof::by_bound(harm);
  };
  const bool inherits_harm = std::ranges::any_of(held, [&](const Source& source) {
    return source.harm > Harm::none && source.provenance->record.index != step_.index;
  });
  for (const TaintedOperand& operand : operands_) {
    const bool selects = step_.handling(*operand.input).any(Handling::copies);
    for (const Source& source : operand.shadow ? operand.sources : Sources()) {
      if (count_of(source, held) > 0) continue;
      if (inherits_harm) {
        context_.say(source.provenance, Merged{taint.provenance.origin()});
      } else {
        context_.say(source.provenance,
                     cleared(proof_for(source.provenance, Harm::none).value(),
                             selects ? Effect::discarded : Effect::agrees, &step_));
      }
    }
  }
  for (const Source& source : held) {
    const Provenance& provenance = source.provenance;
    const bool own = provenance->record.index == step_.index;
    // Flushed values that stay zero may yet be added to something larger, and beside Inf or NaN it
    // is too early to say which elements the program will use.
    const bool too_early = (provenance->kind() == Kind::underflow && source.only_zeros_harmed) ||
                           (std::isinf(taint.bound.error) && non_finite(stats_) > 0);
    if (const auto proof =
            proof_for(provenance, taint.clipped_for != nullptr ? Harm::none : source.harm)) {
      context_.say(provenance, cleared(*proof, Effect::agrees, &step_));
    } else if (source.harm < Harm::now || step_.recorded || (too_early && !source.collapsed)) {
      context_.say(provenance, Carry{});
    } else {
      context_.say(provenance, Pending{ending(own ? Effect::in_output : Effect::wrong_output,
                                              provenance->basis, own ? nullptr : &step_, stats_)});
    }
  }
}

/// Statistics can still show a fault, or that an op has discarded a value.
void Propagation::do_without_replay(const Signs& signs, const Unknown& why) {
  for (const TaintedOperand& operand : operands_) {
    if (!operand.shadow) continue;
    ShadowTaint& taint = *operand.shadow;
    // A pole or a choice can make anything of one small element.
    const bool pole = step_.handling(*operand.input).any(Handling::pole);
    const bool smooth = !step_.replayable() || (output_.floating() && !pole);
    const bool by_stats = (non_finite(operand.stats) > 0 && std::isinf(taint.bound.error)) ||
                          (signs.non_finite && pole);
    if (by_stats && taint.provenance->state == Origin::State::pending)
      context_.say(taint.provenance, Fault{});
    if (by_stats)
      follow_stats(operand, {{taint.provenance, taint.stats}, Form::unknown, false, 1, why});
    const auto proof =
        by_stats ? std::nullopt
                 : taint.negligible_in(smooth ? intact(step_, *operand.input) : at::Tensor(),
                                       step_.replayable());
    for (const Source& source : operand.sources) {
      if (proof) {
        context_.say(source.provenance, cleared(*proof, Effect::agrees, &step_));
      } else if (!by_stats) {
        context_.say(source.provenance, why);
      } else if (source.provenance.origin() != taint.provenance.origin()) {
        context_.say(source.provenance, Merged{taint.provenance.origin()});
      }
    }
  }
  const bool passes_mask = output_.mask && stats_.nan == 0 && !step_.replayable();
  if (signs.non_finite && !flow_.by_stats && !passes_mask) {
    open_singular(/*replayed=*/false);
    flow_.by_stats->why = why;
  } else if (signs.saturates && !signs.clips && step_.inputs.size() == 1) {
    const double largest = ObservedCall(context_.observed, output_).range(0).peak();
    context_.say(context_.open(&output_, {.cause = Cause::overflow, .value = largest}),
                 Fault{ending(Effect::in_output, Evidence::statistics, nullptr, stats_)});
  } else if (signs.saturates || signs.inside) {
    context_.say(context_.open(&output_, {.cause = signs.saturates ? Cause::overflow
                                                   : signs.hides   ? Cause::collapse
                                                                   : Cause::flush}),
                 why);
  } else if (signs.flushes) {
    flow_.shadow = std::make_shared<ShadowTaint>(context_.budget, output_.dtype, stats_);
    flow_.shadow->provenance = open_own(signs, ShadowTaint::kFlushed, nullptr);
    flow_.shadow->bound = own_bound(signs);
  }
}

}  // namespace halfwatch::detail
