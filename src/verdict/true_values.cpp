#include "verdict/true_values.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/ones_like.h>

#include "shadow/each.h"

namespace halfwatch::detail {
namespace {

/// Whether it worked.
bool succeeds(c10::function_ref<void()> replay) {
  try {
    replay();
    return true;
  } catch (const NoReplay& failure) {
    if (failure.why == Obstacle::interrupted) throw;
    return false;
  }
}

/// 1 for each element that may be off, and else 0.
at::Tensor doubtful_in(const ShadowTaint& taint, const at::Tensor& actual) {
  const double most = taint.where().most;
  return std::isinf(most) ? at::ones_like(actual) : actual.abs().le_(most);
}

/// `places` are in the block, on its device.
at::Tensor by_patches(ShadowTaint& taint, const at::Tensor& actual, const at::Tensor& places,
                      std::span<const int64_t> offsets) {
  const at::Tensor values = actual.take(places).cpu();
  return taint.correct(offsets, elements_of(values))
             ? actual.put(places, values.to(actual.device()))
             : actual;
}

at::Tensor by_patches(ShadowTaint& taint, const Block& block, const at::Tensor& actual,
                      const at::Tensor& doubtful) {
  const at::Tensor places = doubtful.flatten().nonzero().flatten();
  const at::Tensor offsets = block.offsets(actual.device()).take(places).cpu();
  return by_patches(taint, actual, places,
                    {offsets.const_data_ptr<int64_t>(), static_cast<size_t>(offsets.numel())});
}

/// An element that is within rounding of what the op gives for true operands stays as it is.
Estimate merged(const ShadowTaint& taint, const at::Tensor& actual, const at::Tensor& doubtful,
                const Estimate& given) {
  const auto is_sound = [](const auto& actual, const auto& doubtful, const auto& truth,
                           const auto& slack) {
    return (abs(truth - actual) + slack - abs(truth) * kNegligible <= 0.0) | (doubtful <= 0.0);
  };
  if (!given.slack.defined()) {
    return {each(
        [&](const auto& held, const auto& doubt, const auto& truth) {
          return where(is_sound(held, doubt, truth, 0.0), held, truth);
        },
        actual, doubtful, given.values)};
  }
  const double bound = taint.bound.error;
  const auto value = [=](const auto& held, const auto& doubt, const auto& truth,
                         const auto& slack) {
    return where(is_sound(held, doubt, truth, slack) | (slack > bound), held, truth);
  };
  const auto slack_left = [=](const auto& held, const auto& doubt, const auto& truth,
                              const auto& slack) {
    return where(is_sound(held, doubt, truth, slack), 0.0, at_most(slack, bound));
  };
  return {each(value, actual, doubtful, given.values, given.slack),
          each(slack_left, actual, doubtful, given.values, given.slack)};
}

/// Whether it is where gradients were flushed, and no fix has been tried on them.
bool lacks_a_trial(const ShadowTaint& taint) {
  const ShadowTaint::DeferredReplay& how = *taint.deferred;
  return how.step->backward && how.signs.flushes && how.step->op->maps_elements() && !how.waiting &&
         !taint.surveyed && taint.provenance->record.index == how.step->index;
}

/// Fixes are tried on patches, which the ops that follow may never ask for.
void try_the_worst(ShadowTaint& taint, const Block& block, const at::Tensor& actual,
                   const at::Tensor& truth) {
  const at::Tensor errors = truth.sub(actual).abs_();
  const auto worst = errors.amax().item<double>();
  if (!(worst > 0)) return;
  const at::Tensor place = errors.argmax();
  const auto offset = block.offsets(actual.device()).take(place).item<int64_t>();
  auto value = actual.take(place).item<double>();
  succeeds([&] { taint.correct({&offset, 1}, {&value, 1}); });
}

}  // namespace

DenseReplayer* TrueValues::replayer_of(ShadowTaint& taint) {
  auto& replayer = known_[&taint].replayer;
  if (replayer) return replayer->get();
  replayer.emplace();
  if (!taint.deferred || !taint.deferred->expected.empty() || taint.clipped_for != nullptr ||
      taint.deferred->signs.saturates)
    return nullptr;
  const ShadowTaint::DeferredReplay& how = *taint.deferred;
  DenseReplayer::Operands operands{{}, how.carried ? how.carried->error : HUGE_VAL};
  if (!how.signs.need_replay() && !how.signs.flushed_scalar)
    operands.sound_above = how.signs.coarse;
  for (const auto& operand : how.operands) {
    DenseReplayer::Truth& truth = operands.truths.emplace_back();
    if (operand) truth = [this, operand](auto&... which) { return of(*operand, which...); };
  }
  replayer = DenseReplayer::of(*how.step, how.step->outputs[how.output], taint.widened_limit(),
                               budget_, std::move(operands));
  return replayer->get();
}

Estimate TrueValues::of(ShadowTaint& taint, const Block& block, const at::Tensor& actual) {
  Known& known = known_[&taint];
  if (known.block != block) {
    known.values = {};
    known.block.reset();
    known.values = work_out(taint, block, actual);
    known.block = block;
  }
  return known.values;
}

/// A patch costs about as much as 16 elements of a dense replay, or 256 terms of a weighted sum.
bool TrueValues::prefers_dense(ShadowTaint& taint, const at::Tensor& doubtful, int64_t count) {
  constexpr int64_t kShallow = 256;
  constexpr int64_t kLargePart = int64_t{1} << 16;
  const bool sparse = doubtful.is_cpu() && count * kDenseShare < doubtful.numel();
  if (taint.complete || !taint.deferred || (sparse && taint.deferred->step->op->maps_elements()))
    return false;
  const DenseReplayer* const replayer = replayer_of(taint);
  if (replayer == nullptr) return false;
  const Split& split = replayer->split();
  // For one patch, all of its part is run.
  if (sparse)
    return !split.product && split.output.inner_size() >= kLargePart && !taint.deferred->waiting;
  return !doubtful.is_cpu() || !split.product ||
         std::max(non_finite(taint.stats), count) >= kDenseFrom ||
         taint.deferred->pulls >= kMostPulls ||
         split.inputs[split.product->left].inner_size() < kShallow;
}

std::optional<Estimate> TrueValues::by_dense_replay(ShadowTaint& taint, const Block& block) {
  bool& failed = known_[&taint].no_dense;
  DenseReplayer* const replayer = failed ? nullptr : replayer_of(taint);
  std::optional<Estimate> values;
  failed = replayer == nullptr || !succeeds([&] { values = replayer->values_of(block, room_); });
  return values;
}

Estimate TrueValues::work_out(ShadowTaint& taint, const Block& block, const at::Tensor& actual) {
  if (std::optional<Places> few = taint.complete ? taint.patched(block) : std::nullopt) {
    if (few->offsets.empty()) return {actual};
    const at::Tensor places =
        at::from_blob(few->in_block.data(), {std::ssize(few->in_block)}, at::kLong);
    return {by_patches(taint, actual, places.to(actual.device()), few->offsets)};
  }
  std::optional<Estimate> marked =
      taint.marks
          ? taint.marks->true_values(block, actual, taint.bound.error, known_[&taint].decoded)
          : std::nullopt;
  // Marks of a flush are what is left once its replay is lost, or about to be.
  if (marked && (!marked->slack.defined() || std::isfinite(taint.bound.error))) return *marked;
  if (std::isinf(taint.bound.error) && !taint.complete && non_finite(taint.stats) > 0 &&
      std::isinf(actual.abs().amin().item<double>())) {  // none of it is sound
    if (std::optional<Estimate> dense = by_dense_replay(taint, block)) return *dense;
  }
  const at::Tensor doubtful = marked ? marked->slack.sign() : doubtful_in(taint, actual);
  const auto count = doubtful.sum().item<int64_t>();
  if (count == 0) return {actual};
  std::optional<Estimate> dense;
  const bool dense_first = prefers_dense(taint, doubtful, count);
  if (dense_first) dense = by_dense_replay(taint, block);
  if (bool& failed = known_[&taint].no_patches; !dense && !failed) {
    at::Tensor values;
    failed = !succeeds([&] { values = by_patches(taint, block, actual, doubtful); });
    if (!failed) return {values};
  }
  if (!dense && !dense_first) dense = by_dense_replay(taint, block);
  if (!dense) return {actual, doubtful.mul_(std::min(taint.bound.error, kWideLimit))};
  if (!c10::isFloatingType(taint.dtype)) return *dense;
  Estimate values = merged(taint, actual, doubtful, *dense);
  if (lacks_a_trial(taint)) try_the_worst(taint, block, actual, values.values);
  if (taint.is_loose() || taint.is_costly_gradient()) taint.deferred->reworked += actual.numel();
  if (taint.is_loose()) {
    taint.deferred->found_off += values.values.clone().ne_(actual).sum().item<int64_t>();
  }
  return values;
}

}  // namespace halfwatch::detail
