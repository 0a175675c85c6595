#include "verdict/shadow_taint.h"

#include <algorithm>
#include <numeric>

#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

/// Stands for a true value that is beyond fp64 too.
constexpr double kBeyondFp64 = 1e300;
constexpr size_t kMostSources = 1024;
constexpr size_t kMostCandidates = 8;  // of one operand
constexpr size_t kTriedParts = 16;

double capped(double value) {
  return std::isfinite(value) ? std::min(std::abs(value), kBeyondFp64) : kBeyondFp64;
}

Layout layout_of(const Value& view) { return {uncut(view), view.strides, view.offset}; }

auto priority_of(const Source& source) {
  return std::pair(source.harm > Harm::none,
                   blame_priority(source.provenance, {.pos_inf = source.non_finite ? 1 : 0}));
}

}  // namespace

Bound own_bound(const Signs& signs) {
  if (!signs.flushes) return {};
  const bool only_scalar = signs.flushed_scalar && signs.coarse == 0;
  return {only_scalar ? std::abs(*signs.flushed_scalar) : flush_limit(*signs.format), signs.coarse};
}

std::optional<Places> ShadowTaint::patched(const Block& block) const {
  Places found;
  const bool in_runs = block.for_each_run([&](int64_t place, int64_t offset, int64_t count) {
    patches_.for_each(offset, 1, count, [&](int64_t i, uint16_t /*source*/) {
      found.in_block.push_back(place + i);
      found.offsets.push_back(offset + i);
    });
  });
  return in_runs ? std::optional(std::move(found)) : std::nullopt;
}

void ShadowTaint::mark(Marks off) {
  marks = std::move(off);
  marks_charge_.emplace(budget_.patches, &marks, marks->bytes());
}

bool ShadowTaint::is_loose() const {
  constexpr double kGrown = 4;
  return !complete && !measured && harm == Harm::none && deferred && !deferred->overdue_once &&
         !deferred->candidates.empty() && provenance &&
         bound.error > kGrown * flush_limit(*provenance->diagnosis.format);
}

bool ShadowTaint::is_costly_gradient() const {
  return !complete && !marks && deferred && deferred->step->backward && !deferred->overdue_once &&
         (depth > 0 || !deferred->step->op->maps_elements());
}

Magnitudes ShadowTaint::where() const {
  return stand_in != 0 || std::isinf(bound.error) ? Magnitudes::from(stand_in != 0 ? HUGE_VAL : 0)
                                                  : Magnitudes::up_to(bound.small);
}

void ShadowTaint::add_operand(size_t input, const std::shared_ptr<ShadowTaint>& taint,
                              const Sources& in_view) {
  deferred->operands[input] = taint;
  if (taint->harm > Harm::none) wrong_since = std::min(wrong_since, taint->wrong_since);
  if (!taint->complete && (taint->deferred || !taint->marks))
    depth = std::max(depth, taint->depth + 1);
  const bool apart = taint->complete && in_view.size() > 1 && in_view.size() <= kMostCandidates;
  if (!apart)
    deferred->candidates.push_back({input, std::ranges::max(in_view, {}, priority_of).provenance});
  for (size_t i = 0; apart && i < taint->sources.size(); ++i) {
    const Provenance& one = taint->sources[i].provenance;
    if (taint->sources[i].count > 0) deferred->candidates.push_back({input, one, i});
  }
  sources.resize(kInherited + deferred->candidates.size());
}

Provenance ShadowTaint::provenance_of(const Candidate& candidate) const {
  // That of an operand is only a guess until its own replay has run.
  const ShadowTaint& operand = *deferred->operands[candidate.input];
  return candidate.source || (operand.complete && operand.written_in_parts_) ? candidate.provenance
         : operand.complete && operand.deferred == std::nullopt              ? candidate.provenance
                                                                             : operand.provenance;
}

/// Of an operand's several origins, the one whose elements did the harm that `found` holds.
Provenance ShadowTaint::provenance_of(const Candidate& candidate, const Source& found,
                                      Replayer& replayer) const {
  const ShadowTaint& operand = *deferred->operands[candidate.input];
  const auto origins = std::ranges::count_if(operand.sources, &Source::count);
  Provenance likeliest = provenance_of(candidate);
  // What a clamp has cut off is blamed on the cast, and not on the clamp.
  if (candidate.source || found.harm == Harm::none || operand.clipped_for != nullptr ||
      origins < 2 || std::cmp_greater(origins, kMostCandidates))
    return likeliest;
  const Source* read = nullptr;
  for (size_t i = 0; i < operand.sources.size(); ++i) {
    const Source& one = operand.sources[i];
    if (one.count == 0 ||
        !replayer.in_input(candidate.input, operand.patches_, i).has(found.sample.part))
      continue;
    if (one.provenance.origin() == likeliest.origin()) return likeliest;
    read = &one;
  }
  return read != nullptr ? read->provenance : likeliest;
}

/// The candidates, the likeliest first.
std::vector<size_t> ShadowTaint::ranked() const {
  // A sum takes in absolute errors, and a product relative ones. Of two alike, the earlier counts.
  const bool absolute = deferred->step->op->is(kAdds | kCopies);
  const auto rank = [&](size_t i) {
    const Candidate& candidate = deferred->candidates[i];
    const auto [error, size] = deferred->corrections.empty()
                                   ? std::pair(0.0, 0.0)
                                   : deferred->corrections[candidate.input];
    const double share = absolute ? error : error / (error + size);
    const int weight = error >= kBeyondFp64 ? INT_MAX : error > 0 ? std::ilogb(share) / 2 : INT_MIN;
    const ShadowTaint& operand = *deferred->operands[candidate.input];
    const bool bad = !candidate.source || operand.sources[*candidate.source].non_finite;
    return std::pair(weight,
                     blame_priority(provenance_of(candidate), bad ? operand.stats : Stats()));
  };
  std::vector<size_t> order(deferred->candidates.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), rank);
  return order;
}

const Limits* ShadowTaint::widened_limit() const {
  const Signs& signs = deferred->signs;
  const bool overflowed =
      signs.saturates || std::ranges::any_of(deferred->candidates, [](const Candidate& one) {
        return one.provenance->kind() != Kind::underflow;
      });
  return !overflowed ? nullptr : signs.format != nullptr ? signs.format : &limits(Format::fp64);
}

Replayer ShadowTaint::replayer() const {
  // The smaller the parts, the better can the elements of two origins be told apart.
  const auto serious = std::ranges::count_if(deferred->candidates, [&](const Candidate& one) {
    return !one.provenance->minor && deferred->step->inputs[one.input].floating();
  });
  using Grain = Replayer::Grain;
  const Grain grain = serious > 1 && serious == std::ssize(deferred->candidates) ? Grain::finest
                      : budget_.shortcuts || deferred->candidates.size() > 1     ? Grain::parts
                                                                                 : Grain::whole;
  return {*deferred->step, deferred->step->outputs[deferred->output], budget_.bytes,
          widened_limit(), grain};
}

Parts ShadowTaint::suspect_parts(Replayer& replayer) {
  const Signs& signs = deferred->signs;
  const bool all = !budget_.shortcuts || signs.hides;
  // A bound leaves only the small elements in question, or the rows of nothing else.
  Parts within_bound(replayer.parts(), /*all=*/true);
  if (const auto& carried = deferred->carried; carried && !all) {
    const bool by_rows = signs.mixes && !measured;
    within_bound = replayer.in_output(Magnitudes::up_to(by_rows ? 0 : carried->small));
    if (by_rows && carried->small > 0) within_bound |= replayer.with_row_below(carried->small);
  }
  Parts parts(replayer.parts());
  for (Candidate& candidate : deferred->candidates) {
    if (within_bound.empty()) break;
    const ShadowTaint& operand = *deferred->operands[candidate.input];
    Parts reading = operand.complete
                        ? replayer.in_input(candidate.input, operand.patches_, candidate.source)
                        : replayer.in_input(candidate.input, operand.where());
    parts |= reading;
    if (deferred->candidates.size() > 1) candidate.parts = std::move(reading);
  }
  if (all) return within_bound;
  parts &= within_bound;
  if (signs.flushes || signs.inside) parts |= replayer.in_output(Magnitudes::up_to(signs.coarse));
  if (signs.non_finite)
    parts |= deferred->unexplained.value_or(replayer.in_output(Magnitudes::from(HUGE_VAL)));
  if (signs.saturates) parts |= replayer.in_output(Magnitudes::from(kAtLimit * signs.format->max));
  return parts;
}

std::vector<Evaluator::Correction> ShadowTaint::corrections() {
  DeferredReplay& how = *deferred;
  how.corrections.resize(how.operands.size());
  std::vector<Evaluator::Correction> all(how.operands.size());
  for (size_t i = 0; i < all.size(); ++i) {
    if (!how.operands[i]) continue;
    all[i] = [&how, i](std::span<const int64_t> offsets, std::span<double> values) {
      const std::vector<double> held(values.begin(), values.end());
      if (!how.operands[i]->correct(offsets, values)) return false;
      const bool expected = std::ranges::count(how.expected, i) > 0;
      for (size_t j = 0; j < held.size(); ++j) {
        if (expected && std::isinf(held[j])) values[j] = held[j];
        if (values[j] != held[j]) how.corrections[i].first += capped(values[j] - held[j]);
        if (std::isfinite(held[j])) how.corrections[i].second += std::abs(held[j]);
      }
      return true;
    };
  }
  return all;
}

void ShadowTaint::add(const Replayer::Tile& tile, Patches::Writer* writer) {
  const Signs& signs = deferred->signs;
  const std::vector<size_t> order = ranked();
  const auto each = std::ssize(tile.offsets) / std::ssize(tile.parts);
  const auto inherited_by = [&](size_t i) {
    const auto reads = [&](size_t one) {
      return deferred->candidates[one].parts &&
             deferred->candidates[one].parts->has(tile.parts[i / each]);
    };
    const auto found = order.size() > 1 ? std::ranges::find_if(order, reads) : order.end();
    return order.empty() ? size_t{kOverflowed}
                         : kInherited + (found != order.end() ? *found : order[0]);
  };
  for (size_t i = 0; i < tile.offsets.size(); ++i) {
    Element e{tile.actual[i], tile.wide[i], tile.truth[i]};
    const auto row_peak = [&] { return tile.row_peak(i); };
    const auto sample = [&](double size) {
      return Sample{tile.parts[i / each], static_cast<int64_t>(i) % each, tile.offsets[i], size};
    };
    const Fate fate = classify(e, signs, row_peak);
    if (fate == Fate::sound) continue;
    if (fate == Fate::singular) {
      if (singular.nan == 0) singular_at = sample(0);
      ++(std::isnan(e.actual) ? singular.nan : e.actual > 0 ? singular.pos_inf : singular.neg_inf);
      // Of those, the ones in parts that read no Inf or NaN.
      singular.numel +=
          deferred->unexplained && deferred->unexplained->has(tile.parts[i / each]) ? 1 : 0;
      continue;
    }
    const double size = std::abs(fate == Fate::inherited ? e.truth : e.wide);
    if (std::isinf(e.truth)) e.truth = std::copysign(kBeyondFp64, e.truth);
    const size_t number = fate == Fate::inherited ? inherited_by(i)
                          : fate == Fate::flushed ? size_t{kFlushed}
                                                  : size_t{kOverflowed};
    Source& source = sources[number];
    const bool known = source.harm == Harm::now && !source.only_zeros_harmed;
    const Harm its = known ? Harm::now : weigh(e, fate, signs, row_peak);
    if (const int64_t part = tile.parts[i / each];
        source.parts.size() < kTriedParts && (source.parts.empty() || source.parts.back() != part))
      source.parts.push_back(part);
    if (std::pair(its, size) > std::pair(source.harm, source.sample.size)) {
      if (its > source.harm) source.trial.reset();
      source.harm = its;
      source.sample = sample(size);
    }
    ++source.count;
    source.error += capped(e.actual - e.truth);
    source.non_finite |= !std::isfinite(e.actual);
    source.collapsed |= fate == Fate::collapsed;
    source.only_zeros_harmed &= its != Harm::now || e.actual == 0;
    harm = std::max(harm, its);
    measured_.error =
        std::max(measured_.error,
                 std::isfinite(e.actual - e.truth) ? std::abs(e.actual - e.truth) : HUGE_VAL);
    measured_.small =
        std::max(measured_.small, std::isnan(e.actual) ? HUGE_VAL : std::abs(e.actual));
    if (writer != nullptr) writer->set(tile.offsets[i], e.actual, e.truth, number);
  }
}

/// Returns whether the patches fitted the budget. If not, none are left.
template <class Some>
bool ShadowTaint::replay(Replayer& replayer, const Some& parts) {
  bool fitted = true;
  replayer.run(parts, corrections(), [&](const Replayer::Tile& tile) {
    Patches::Writer writer(patches_);
    add(tile, fitted ? &writer : nullptr);
    charge_.set(patches_.bytes());
    // One large taint must leave room for the small ones that it may be worked out from.
    if (budget_.patches.room() >= patches_.bytes() ||
        std::is_same_v<Some, std::span<const int64_t>>)
      return;
    fitted = false;
    patches_ = {};
    charge_.set(0);
  });
  return fitted;
}

/// Gives each source that the replays have found its trail, and tries fixes on it.
void ShadowTaint::trace_sources(Replayer& replayer) {
  const Step& step = *deferred->step;
  const Value& output = step.outputs[deferred->output];
  const Limits* const format = deferred->signs.format;
  const Source* worst = nullptr;
  for (size_t i = 0; i < sources.size(); ++i) {
    Source& source = sources[i];
    if (source.count == 0) continue;
    const bool own =
        i < kInherited && source.provenance && source.provenance->record.index == step.index;
    const Provenance from =
        own              ? source.provenance
        : i < kInherited ? provenance
                         : provenance_of(deferred->candidates[i - kInherited], source, replayer);
    if (own && std::exchange(from->basis, Evidence::replay) != Evidence::replay) {
      // If the true result fits, it is a fused kernel's own arithmetic that has overflowed.
      const double most = source.sample.size > format->max ? format->max : limits(Format::fp32).max;
      from->place_at(replayer.origin_of(source.sample.offset,
                                        [&](double value) {
                                          return i == kOverflowed
                                                     ? !(std::abs(value) <= most)
                                                     : value != 0 &&
                                                           std::abs(value) <=
                                                               std::max(flush_limit(*format),
                                                                        deferred->signs.coarse);
                                        }),
                     step);
    }
    if (own && from->diagnosis.cause != Cause::flushed_scalar)
      from->diagnosis.value = source.sample.size;
    if (own && from->diagnosis.cause == Cause::flush)
      from->diagnosis.subnormal =
          deferred->signs.coarse > 0 && source.sample.size > flush_limit(*format);
    // A gradient's flush is tried where it arises, as it may come to need a loss scale, unless its
    // zeros are as few as by chance. Further on it is tried only where it does harm.
    const bool by_chance = deferred->signs.mixes && source.count < kChanceZeros * output.numel;
    const bool of_gradient = step.backward && from->kind() == Kind::underflow;
    const bool matters =
        source.harm > Harm::none || (of_gradient ? own && !by_chance : !from->minor);
    // Each part of a weighted sum reads a block of the weight, so a harmless one has only its
    // worst.
    const bool only_worst = deferred->signs.mixes && of_gradient && source.harm == Harm::none;
    if (!source.trial && matters && !from->closed() && !step.recorded)
      source.trial = try_fixes(replayer, step, output, source.sample,
                               only_worst ? std::vector<int64_t>() : source.parts, corrections(),
                               from->diagnosis, own);
    const Trial trial = source.trial.value_or(
        trial_by_size(output, source.sample, from->kind() != Kind::underflow));
    if (own) from->trial = trial;
    source.provenance = from.through(step, trial);
    const auto rank = [](const Source& one) {
      return std::tuple(one.non_finite, std::min(one.error, kBeyondFp64), priority_of(one));
    };
    if (worst == nullptr || rank(source) > rank(*worst)) worst = &source;
  }
  if (worst != nullptr) provenance = worst->provenance;
}

void ShadowTaint::forget_replays() {
  deferred->waiting.reset();
  patches_ = {};
  measured_ = {};
  singular = {};
  harm = Harm::none;
  for (Source& source : sources) source = {source.provenance};
  surveyed = false;  // should the next replay fail, its sources have no trails
}

void ShadowTaint::open_sources(Replayer& replayer, Open open) {
  for (const Own own : {kFlushed, kOverflowed}) {
    if (sources[own].count > 0 && !sources[own].provenance && open)
      sources[own].provenance = open(own, sources[own]);
  }
  trace_sources(replayer);
}

void ShadowTaint::replay_all(Open open, std::optional<Parts> suspects) {
  if (!writes_.empty()) return apply_writes();
  if (!deferred) throw NoReplay(Obstacle::operand_lost, nullptr);
  Replayer parts_of = replayer();
  forget_replays();
  conclude(parts_of, open, replay(parts_of, suspects ? *suspects : suspect_parts(parts_of)));
}

void ShadowTaint::adopt(const Replayed& elements, Open open) {
  Replayer parts_of = replayer();
  forget_replays();
  const Layout layout = parts_of.output_layout();
  std::vector<int64_t> parts;
  parts.reserve(elements.offsets.size());
  for (const int64_t offset : elements.offsets) parts.push_back(layout.part_at(offset));
  Patches::Writer writer(patches_);
  const auto row_peak = [&](size_t i) { return elements.row_peaks[i]; };
  if (!parts.empty())
    add({parts, elements.offsets, elements.actual, elements.wide, elements.truth, row_peak},
        &writer);
  charge_.set(patches_.bytes());
  for (Source& source : sources) {
    if (source.count == 0) continue;
    const std::vector<int64_t> offsets = layout.offsets({&source.sample.part, 1});
    source.sample.index = std::ranges::find(offsets, source.sample.offset) - offsets.begin();
  }
  conclude(parts_of, open, /*fitted=*/true);
}

void ShadowTaint::conclude(Replayer& replayer, Open open, bool fitted) {
  // A wrong index or condition can change what it chooses by any amount.
  bound = deferred->signs.format == nullptr && measured_.error > 0 ? Bound{HUGE_VAL, HUGE_VAL}
                                                                   : measured_;
  open_sources(replayer, open);
  surveyed = true;
  complete = fitted;
  if (!complete) return;
  marks.reset();
  marks_charge_.reset();
}

void ShadowTaint::replay_at(std::span<const int64_t> offsets, bool all, Open open) {
  Replayer parts_of = replayer();
  const Layout layout = parts_of.output_layout();
  Parts parts(parts_of.parts());
  for (const int64_t offset : offsets) parts.add(layout.part_at(offset));
  if (all) return replay_all(open, std::move(parts));
  forget_replays();
  replay(parts_of, parts);
  open_sources(parts_of, open);
}

void ShadowTaint::replay_a_sample() {
  const auto is_known = [](const auto& operand) {
    return !operand || operand->complete || operand->stand_in != 0;
  };
  if (!std::ranges::all_of(deferred->operands, is_known) || !deferred->step->replayable()) return;
  try {
    Replayer parts_of = replayer();
    if (parts_of.runs_whole()) return;
    Parts parts = suspect_parts(parts_of);
    if (non_finite(stats) > 0) parts &= parts_of.in_output(Magnitudes::from(HUGE_VAL));
    std::vector<int64_t> some;
    for (; some.size() < kTriedParts && !parts.empty(); parts.take(some.back()))
      some.push_back(*parts.first());
    replay(parts_of, std::span<const int64_t>(some));
    trace_sources(parts_of);
  } catch (const NoReplay&) {
    return;  // the fix line will then claim less
  }
}

void ShadowTaint::keep_replay() {
  if (depth > kLongestWait || !deferred->step->replayable() ||
      (deferred->step->op->is(kMutates) && !has_operands(*deferred->step)))
    return deferred.reset();
  deferred->kept = std::make_shared<Step>(*deferred->step);
  keep(deferred->kept, budget_.operands, Until::replayed);
  deferred->step = deferred->kept.get();
}

/// Works out the patches among these elements that are still missing.
void ShadowTaint::pull(std::span<const int64_t> offsets, std::span<const double> values) {
  const double most = where().most;
  const auto doubtful = [&](double value) { return !(std::abs(value) > most); };
  if (complete || std::ranges::none_of(values, doubtful)) return;
  if (!writes_.empty()) return apply_writes();
  if (!deferred) throw NoReplay(Obstacle::operand_lost, nullptr);
  Replayer parts_of = replayer();
  if (!deferred->waiting && parts_of.runs_whole()) replay_all();
  if (complete) return;
  const int64_t count =
      deferred->step->outputs[deferred->output].numel;  // the storage may have grown
  if (!deferred->waiting || budget_.patches.room() < 0) {
    // A reader that crosses all of its parts would have them worked out again for each tile.
    if (!deferred->step->op->maps_elements() &&
        deferred->reworked > kMostPulls * kDenseShare * count)
      throw NoReplay(Obstacle::over_budget, deferred->step->op);
    patches_ = {};
    // To find the suspects, a GPU's tensors would be copied to the host for the sake of a few
    // parts.
    const bool any_part = deferred->step->outputs[deferred->output].device != at::kCPU &&
                          deferred->candidates.size() <= 1;
    deferred->waiting = any_part ? Parts(parts_of.parts(), /*all=*/true) : suspect_parts(parts_of);
  }
  const Layout layout = parts_of.output_layout();
  std::vector<int64_t> wanted;
  for (size_t i = 0; i < offsets.size(); ++i) {
    const int64_t part =
        doubtful(values[i]) && offsets[i] < count ? layout.part_at(offsets[i]) : -1;
    if (part >= 0 && deferred->waiting->take(part)) wanted.push_back(part);
  }
  if (wanted.empty()) return;
  // Each time it reads blocks of the weight, which all the other rows would share.
  if (deferred->step->op->is(kMixes) && ++deferred->pulls == kMostPulls) {
    replay_all();
    return pull(offsets, values);
  }
  if (!std::ranges::is_sorted(wanted)) std::ranges::sort(wanted);
  // Should the replay fail, the parts that were taken must not pass for done.
  Parts waiting = *std::exchange(deferred->waiting, std::nullopt);
  replay(parts_of, std::span<const int64_t>(wanted));
  deferred->waiting = std::move(waiting);
  deferred->reworked += kDenseShare * std::ssize(wanted) * (count / parts_of.parts());
  trace_sources(parts_of);
}

bool ShadowTaint::correct(std::span<const int64_t> offsets, std::span<double> values) {
  if (stand_in != 0) {
    for (double& value : values) value = std::isinf(value) ? std::copysign(stand_in, value) : value;
    return true;
  }
  // Where a flush arose, a replay costs little and tries fixes on it.
  if (marks && marks->exact() && (!deferred || surveyed || !deferred->candidates.empty()))
    return marks->correct(offsets, values);
  if (!complete) pull(offsets, values);
  return patches_.correct(offsets, values);
}

Sources ShadowTaint::sources_in(const Value* view) const {
  if (bound.error == 0) return {};
  if (marks && !complete && view != nullptr && !view->whole && view->dtype == dtype) {
    const at::Tensor off = marks->off_in({uncut(*view), view->strides, view->offset, {0, 1}});
    if (off.defined() && off.count_nonzero().item<int64_t>() == 0) return {};
  }
  if (!complete && (!surveyed || written_in_parts_))
    return {{provenance, harm, 1, 0, non_finite(stats) > 0}};
  std::vector<bool> present(sources.size());
  const auto mark = [&](int64_t /*place*/, uint16_t number) { present[number] = true; };
  const bool all = view == nullptr || view->whole || view->dtype != dtype || !complete;
  if (all && !written_in_parts_) {
    for (size_t i = 0; i < sources.size(); ++i) present[i] = sources[i].count > 0;
  } else if (all) {
    patches_.for_each(0, 1, std::numeric_limits<int64_t>::max(), mark);
  } else {
    layout_of(*view).for_each_run([&](const Layout::Run& run) {
      patches_.for_each(run.offset, run.stride, run.count, mark);
    });
  }
  Sources found;
  for (size_t i = 0; i < sources.size(); ++i) {
    if (present[i]) found.push_back(sources[i]);
  }
  return found;
}

std::optional<Proof> ShadowTaint::negligible_in(const at::Tensor& tensor, bool summed) {
  const int64_t row = summed && tensor.defined() && tensor.dim() > 0 ? tensor.size(-1) : 1;
  if (tensor.defined() && tensor.is_floating_point() && std::isfinite(bound.error) &&
      every_row_reaches(tensor, bound.error * std::max(1 / kNegligible, row / kTolerance))) {
    return Proof::assumed(Assumption::small_in_its_row);
  }
  try {
    if (!complete) replay_all();
  } catch (const NoReplay&) {
    return std::nullopt;
  }
  return Proof::by_replay(complete && patches_.empty() ? Harm::none : Harm::now);
}

void ShadowTaint::apply_writes() {
  for (const auto& [view, written] : writes_) {
    if (written && !written->complete) written->replay_all();
    if (written && !written->complete) throw NoReplay(Obstacle::over_budget, nullptr);
    if (view)
      view->for_each_run(
          [&](const Layout::Run& run) { patches_.erase(run.offset, run.stride, run.count); });
    if (!written || written->patches_.empty()) continue;
    if (patches_.empty() ||
        blame_priority(written->provenance, written->stats) > blame_priority(provenance, stats))
      provenance = written->provenance;
    std::vector<uint16_t> numbers;
    for (const Source& source : written->sources) {
      if (source.count > 0 && sources.size() < kMostSources) sources.push_back(source);
      numbers.push_back(sources.size() - 1);
      if (source.count > 0 && source.harm > sources.back().harm) sources.back() = source;
    }
    patches_.set_all(written->patches_, numbers);
    charge_.set(patches_.bytes());
  }
  writes_.clear();
  complete = true;
}

std::shared_ptr<ShadowTaint> ShadowTaint::overwritten(const std::shared_ptr<ShadowTaint>& old,
                                                      const Value& view,
                                                      const std::shared_ptr<ShadowTaint>& written,
                                                      Use of_the_rest) {
  if (!old && !written) return nullptr;
  const ShadowTaint& first = old ? *old : *written;
  std::shared_ptr<ShadowTaint> sum = old;
  // One that a deferred replay reads must stay as it is.
  if (!first.written_in_parts_ || old.use_count() > 2) {
    sum = std::make_shared<ShadowTaint>(first.budget_, first.dtype, first.stats);
    static_cast<Taint&>(*sum) = first;
    std::tie(sum->bound, sum->harm, sum->complete, sum->scale, sum->clipped_for) =
        std::tie(first.bound, first.harm, first.complete, first.scale, first.clipped_for);
    sum->doubt = first.doubt;
    sum->depth = first.depth + (first.writes_.empty() ? 1 : 0);
    sum->written_in_parts_ = true;
    if (first.written_in_parts_) {
      std::tie(sum->patches_, sum->writes_, sum->sources) =
          std::tie(first.patches_, first.writes_, first.sources);
    } else if (old) {  // a whole output is the first write
      sum->writes_.emplace_back(std::nullopt, old);
    }
  }
  sum->writes_.emplace_back(layout_of(view), written);
  if (old) sum->use = std::max(sum->use, of_the_rest);
  if (old && written) {
    sum->complete &= written->complete;
    if (written->doubt) sum->doubt = written->doubt;
    sum->depth = std::max(sum->depth, written->depth + 1);
    sum->bound = {std::max(sum->bound.error, written->bound.error),
                  std::max(sum->bound.small, written->bound.small)};
    sum->harm = std::max(sum->harm, written->harm);
    sum->scale = std::min(sum->scale, written->scale);
    if (sum->clipped_for != written->clipped_for) sum->clipped_for = nullptr;
    if (written->harm > Harm::none) sum->use = Use::unread;
    if (blame_priority(written->provenance, written->stats) >
        blame_priority(sum->provenance, sum->stats))
      sum->provenance = written->provenance;
    accumulate(sum->stats, written->stats);
  }
  if (std::exchange(sum->complete, false) && sum->budget_.patches.room() >= 0) sum->apply_writes();
  return sum->complete && sum->patches_.empty() ? nullptr : sum;
}

}  // namespace halfwatch::detail
