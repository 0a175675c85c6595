#include "verdict/damage.h"

#include <algorithm>

namespace halfwatch::detail {
namespace {

/// Stands for a true value that is beyond fp64 too.
constexpr double kBeyondFp64 = 1e300;
constexpr size_t kMostSources = 1024;

double capped(double value) {
  return std::isfinite(value) ? std::min(std::abs(value), kBeyondFp64) : kBeyondFp64;
}

Layout layout_of(const Value& view) { return {uncut(view), view.strides, view.offset}; }

}  // namespace

void Survey::add(const Element& e, int64_t offset, Fate fate, Harm its_harm) {
  if (fate == Fate::inherited) {
    ++inherited;
    inherited_non_finite |= !std::isfinite(e.actual);
    inherited_error += capped(e.wide - e.truth);
  } else {
    ++own;
    overflowed |= fate == Fate::overflowed;
    collapsed |= fate == Fate::collapsed;
    if (own == 1 || std::abs(e.wide) > own_largest) own_at = offset;
    own_largest = std::max(own_largest, std::abs(e.wide));
  }
  if (e.actual == 0) own_error += capped(e.wide);
  largest = std::fmax(largest, std::abs(e.truth));
  bound.error = std::max(
      bound.error, std::isfinite(e.actual - e.truth) ? std::abs(e.actual - e.truth) : HUGE_VAL);
  bound.zeros_only &= e.actual == 0;
  harm = std::max(harm, its_harm);
  only_zeros_harmed &= its_harm != Harm::now || e.actual == 0;
}

bool Survey::blames_op() const {
  if (own == 0 || inherited_non_finite) return false;
  return overflowed || collapsed || own_error > inherited_error;
}

std::pair<int, int64_t> blame_priority(const Lead& lead, const Stats& stats) {
  const int harm = lead->excluded           ? 0
                   : non_finite(stats) == 0 ? (lead->routine ? 1 : 2)
                   : only_neg_inf(stats)    ? 3
                   : stats.nan == 0         ? 4
                                            : 5;
  return {harm, -lead->record.index};
}

Magnitudes Damage::where() const {
  if (stand_in != 0) return Magnitudes::from(Magnitudes::kInfinity);
  return Magnitudes::up_to(bound.small());
}

Replayer Damage::replayer() const {
  const bool overflowed = std::ranges::any_of(recipe->operands, [](const auto& operand) {
    return operand && operand->lead->kind() != Kind::underflow;
  });
  return {*recipe->step, recipe->step->outputs[recipe->output], means.bytes, overflowed,
          means.shortcuts};
}

Parts Damage::suspect_parts(Replayer& replayer) const {
  const Signs& signs = recipe->signs;
  if (!means.shortcuts || signs.hides) return Parts(replayer.parts(), /*all=*/true);
  // A bound leaves only the small elements in question, or the rows of nothing else.
  Parts within_bound(replayer.parts(), /*all=*/true);
  if (const auto& carried = recipe->carried) {
    const double most = carried->small();
    within_bound = replayer.in_output(Magnitudes::up_to(signs.mixes ? 0 : most));
    if (signs.mixes && most > 0) within_bound |= replayer.with_row_below(most);
  }
  Parts parts(replayer.parts());
  for (size_t i = 0; i < recipe->operands.size() && !within_bound.empty(); ++i) {
    const Damage* operand = recipe->operands[i].get();
    if (operand == nullptr) continue;
    parts |= operand->complete ? replayer.in_input(i, operand->patches)
                               : replayer.in_input(i, operand->where());
  }
  parts &= within_bound;
  if (signs.flushes || signs.inside) parts |= replayer.in_output(Magnitudes::up_to(0));
  if (signs.non_finite) parts |= replayer.in_output(Magnitudes::from(Magnitudes::kInfinity));
  if (signs.saturates) parts |= replayer.in_output(Magnitudes::from(signs.format->max));
  return parts;
}

/// Returns whether the patches fitted the budget. If not, none are left.
template <class Some>
bool Damage::replay(Replayer& replayer, const Some& parts) {
  Recipe& how = *recipe;
  how.corrections.resize(how.operands.size());
  std::vector<Replayer::Correct::value_type> correct_operand(how.operands.size());
  for (size_t i = 0; i < how.operands.size(); ++i) {
    if (!how.operands[i]) continue;
    correct_operand[i] = [&how, i](std::span<const int64_t> offsets, std::span<double> values) {
      const std::vector<double> held(values.begin(), values.end());
      if (!how.operands[i]->correct(offsets, values)) return false;
      for (size_t j = 0; j < held.size(); ++j) {
        if (values[j] != held[j]) how.corrections[i].first += capped(values[j] - held[j]);
        if (std::isfinite(held[j])) how.corrections[i].second += std::abs(held[j]);
      }
      return true;
    };
  }
  bool fitted = true;
  replayer.run(parts, correct_operand, [&](const Replayer::Tile& tile) {
    Patches::Writer writer(patches);
    for (size_t i = 0; i < tile.offsets.size(); ++i) {
      Element element{tile.actual[i], tile.wide[i], tile.truth[i]};
      const auto row_peak = [&] { return tile.row_peak(i); };
      const Fate fate = classify(element, how.signs, row_peak);
      if (fate == Fate::sound) continue;
      if (fate == Fate::singular) {
        Stats& counts = survey.singular;
        if (counts.nan == 0) survey.singular_at = tile.offsets[i];
        ++(std::isnan(element.actual) ? counts.nan
           : element.actual > 0       ? counts.pos_inf
                                      : counts.neg_inf);
        continue;
      }
      if (std::isinf(element.truth)) element.truth = std::copysign(kBeyondFp64, element.truth);
      const bool known = survey.harm == Harm::now && !survey.only_zeros_harmed;
      survey.add(element, tile.offsets[i], fate,
                 known ? Harm::none : weigh(element, fate, how.signs, row_peak));
      if (fitted) writer.set(tile.offsets[i], element.actual, element.truth);
    }
    charge.set(patches.bytes());
    // One large damage must leave room for the small ones that it may be worked out from.
    if (means.patches.room() >= patches.bytes() || std::is_same_v<Some, std::span<const int64_t>>)
      return;
    fitted = false;
    patches = {};
    charge.set(0);
  });
  if (how.own && survey.own > 0) {
    if (std::exchange(how.own->basis, Evidence::replay) != Evidence::replay)
      how.own.place_at(own_place(), *how.step);
    if (how.own->diagnosis.cause == Cause::flush) how.own->diagnosis.value = survey.own_largest;
  }
  if (survey.blames_op() && how.own) {
    lead = how.own;
  } else if (survey.inherited > 0) {
    const Limits* format = how.signs.format;
    const bool in_range = format == nullptr ||
                          (survey.largest <= format->max && survey.largest >= format->min_normal);
    lead = inherited_lead().through(*how.step, in_range);
  }
  return fitted;
}

void Damage::survey_all() {
  if (!writes.empty()) return apply_writes();
  if (!recipe) throw NoReplay(Obstacle::operand_lost, nullptr);
  Replayer parts_of = replayer();
  recipe->waiting.reset();
  patches = {};
  survey = {};
  complete = replay(parts_of, suspect_parts(parts_of));
  bound = survey.bound;
  // A wrong index or condition can change what it chooses by any amount.
  if (recipe->signs.format == nullptr && survey.any()) bound = {HUGE_VAL, false};
}

Lead Damage::inherited_lead() const {
  // A sum takes in absolute errors, and a product relative ones. Of two alike, the earlier counts.
  const bool absolute = recipe->step->op->is(kAdds | kCopies);
  const auto rank = [&](size_t i) {
    const Damage& operand = *recipe->operands[i];
    const auto [error, size] =
        i < recipe->corrections.size() ? recipe->corrections[i] : std::pair(0.0, 0.0);
    const double share = absolute ? error : error / (error + size);
    const int weight = error >= kBeyondFp64 ? INT_MAX : error > 0 ? std::ilogb(share) / 2 : INT_MIN;
    return std::pair(weight, blame_priority(operand.lead, operand.stats));
  };
  std::optional<size_t> worst;
  for (size_t i = 0; i < recipe->operands.size(); ++i) {
    if (recipe->operands[i] && (!worst || rank(i) > rank(*worst))) worst = i;
  }
  const Damage& operand = *recipe->operands[worst.value()];
  const Lead in_view = operand.lead_in(recipe->step->inputs[*worst]);
  return in_view ? in_view : operand.lead;
}

const Place* Damage::own_place() const {
  if (recipe->step->op->formula == nullptr) return nullptr;
  const Limits& format = *recipe->signs.format;
  // If the true result fits, it is the kernel's own arithmetic that has overflowed.
  const double most = survey.own_largest > format.max ? format.max : limits(Format::fp32).max;
  return replayer().origin_of(survey.own_at, [&](double value) {
    return survey.overflowed || survey.collapsed
               ? !(std::abs(value) <= most)
               : value != 0 && std::abs(value) <= flush_limit(format);
  });
}

const Place* Damage::singular_place() const {
  if (recipe->step->op->formula == nullptr) return nullptr;
  const bool nan = survey.singular.nan > 0;
  return replayer().origin_of(survey.singular_at, [&](double value) {
    return nan ? std::isnan(value) : std::isinf(value);
  });
}

void Damage::keep_recipe() {
  if (depth > kLongestWait || !replayable(*recipe->step)) return forget_recipe();
  recipe->kept = std::make_shared<Step>(*recipe->step);
  keep(recipe->kept, means.operands, /*hold_outputs=*/false);
  recipe->step = recipe->kept.get();
}

/// Works out the patches among these elements that are still missing.
void Damage::pull(std::span<const int64_t> offsets, std::span<const double> values) {
  const double most = where().most;
  const auto doubtful = [&](double value) { return !(std::abs(value) > most); };
  if (std::ranges::none_of(values, doubtful)) return;
  if (!writes.empty()) return apply_writes();
  if (!recipe) throw NoReplay(Obstacle::operand_lost, nullptr);
  Replayer parts_of = replayer();
  if (!recipe->waiting && parts_of.runs_whole()) survey_all();
  if (complete) return;
  if (!recipe->waiting || means.patches.room() < 0) {
    patches = {};
    recipe->waiting = suspect_parts(parts_of);
  }
  const Layout layout = parts_of.output_layout();
  const int64_t count = recipe->step->outputs[recipe->output].numel;  // the storage may have grown
  std::vector<int64_t> wanted;
  for (size_t i = 0; i < offsets.size(); ++i) {
    const int64_t part =
        doubtful(values[i]) && offsets[i] < count ? layout.part_at(offsets[i]) : -1;
    if (part >= 0 && recipe->waiting->take(part)) wanted.push_back(part);
  }
  if (!std::ranges::is_sorted(wanted)) std::ranges::sort(wanted);
  // Should the replay fail, the parts that were taken must not pass for done.
  Parts waiting = *std::exchange(recipe->waiting, std::nullopt);
  replay(parts_of, std::span<const int64_t>(wanted));
  recipe->waiting = std::move(waiting);
}

bool Damage::correct(std::span<const int64_t> offsets, std::span<double> values) {
  if (stand_in != 0) {
    for (double& value : values) value = std::isinf(value) ? std::copysign(stand_in, value) : value;
    return true;
  }
  if (!complete) pull(offsets, values);
  return patches.correct(offsets, values);
}

Lead Damage::lead_in(const Value& view) const {
  if (!complete || (view.whole && sources.empty())) return lead;
  const Suspect* worst = nullptr;
  layout_of(view).for_each_run([&](const Layout::Run& run) {
    patches.for_each(run.offset, run.stride, run.count, [&](int64_t /*place*/, uint16_t number) {
      const Suspect* source = sources.empty() ? this : &sources[number];
      if (worst == nullptr || (source != worst && blame_priority(source->lead, source->stats) >
                                                      blame_priority(worst->lead, worst->stats)))
        worst = source;
    });
  });
  return worst != nullptr ? worst->lead : Lead();
}

bool Damage::negligible_in(const at::Tensor& tensor, bool summed) {
  const int64_t row = summed && tensor.defined() && tensor.dim() > 0 ? tensor.size(-1) : 1;
  if (tensor.defined() && tensor.is_floating_point() && std::isfinite(bound.error) &&
      every_row_reaches(tensor, bound.error * std::max(1 / kNegligible, row / kTolerance))) {
    return true;
  }
  try {
    if (!complete) survey_all();
  } catch (const NoReplay&) {
    return false;
  }
  return complete && patches.empty();
}

void Damage::apply_writes() {
  for (const auto& [view, written] : writes) {
    if (written && !written->complete) written->survey_all();
    if (written && !written->complete) throw NoReplay(Obstacle::over_budget, nullptr);
    if (view)
      view->for_each_run(
          [&](const Layout::Run& run) { patches.erase(run.offset, run.stride, run.count); });
    if (!written || written->patches.empty()) continue;
    if (patches.empty() ||
        blame_priority(written->lead, written->stats) > blame_priority(lead, stats))
      lead = written->lead;
    if (sources.size() < kMostSources) sources.push_back(*written);
    patches.set_all(written->patches, sources.size() - 1);
    charge.set(patches.bytes());
  }
  writes.clear();
  complete = true;
}

std::shared_ptr<Damage> Damage::successor() const {
  auto next = std::make_shared<Damage>(means, dtype, stats);
  static_cast<Suspect&>(*next) = *this;
  next->bound = bound;
  next->survey.harm = survey.harm;
  next->complete = complete;
  next->depth = depth + (writes.empty() ? 1 : 0);
  return next;
}

void Damage::take_in(const Damage& written) {
  complete &= written.complete;
  depth = std::max(depth, written.depth + 1);
  bound = {std::max(bound.error, written.bound.error),
           bound.zeros_only && written.bound.zeros_only};
  survey.harm = std::max(survey.harm, written.survey.harm);
  if (written.survey.harm > Harm::none) use = Use::unread;
  if (blame_priority(written.lead, written.stats) > blame_priority(lead, stats))
    lead = written.lead;
  accumulate(stats, written.stats);
}

std::shared_ptr<Damage> Damage::overwritten(const std::shared_ptr<Damage>& old, const Value& view,
                                            const std::shared_ptr<Damage>& written,
                                            Use of_the_rest) {
  if (!old && !written) return nullptr;
  std::shared_ptr<Damage> sum;
  if (!old) {
    sum = written->successor();
  } else if (old->writes.empty() && old->sources.empty()) {  // a whole output is the first write
    sum = old->successor();
    sum->writes.emplace_back(std::nullopt, old);
  } else if (old.use_count() > 1) {  // a recipe reads it, so it must stay as it is
    sum = old->successor();
    std::tie(sum->patches, sum->writes, sum->sources) =
        std::tie(old->patches, old->writes, old->sources);
  } else {
    sum = old;
  }
  sum->writes.emplace_back(layout_of(view), written);
  if (old) sum->use = std::max(sum->use, of_the_rest);
  if (old && written) sum->take_in(*written);
  if (std::exchange(sum->complete, false) && sum->means.patches.room() >= 0) sum->apply_writes();
  return sum->complete && sum->patches.empty() ? nullptr : sum;
}

}  // namespace halfwatch::detail
