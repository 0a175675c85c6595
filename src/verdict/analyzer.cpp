#include "verdict/analyzer.h"

#include <algorithm>

#include "core/sites.h"
#include "scan/tensor.h"
#include "torch_private/no_hook.h"
#include "verdict/thrown.h"

namespace halfwatch::detail {
namespace {

void raise_use(Storage& storage, Use use) {
  for (Taint* taint :
       std::array<Taint*, 2>{storage.stats_taint.get(), storage.shadow_taint.get()}) {
    if (taint != nullptr) taint->use = std::max(taint->use, use);
  }
}

/// Whether the op has taken the whole taint off the program's hands.
Use use_of(const Step& step, const Taint& taint, const TaintedOperand& operand) {
  if (step.recorded) return Use::consumed;
  const Value& output = step.outputs[0];
  if (output.dtype == at::kBool)
    return step.handling(*operand.input).any(Handling::tests) &&
                   taint.provenance->kind() != Kind::bad_input
               ? Use::tested
               : Use::passed_over;
  const int64_t viewed = non_finite(operand.stats);
  const bool all = operand.input->whole || (viewed > 0 && viewed >= non_finite(taint.stats));
  return all && !(step.op->is(kPicks) && !has_non_finite(output)) ? Use::consumed
                                                                  : Use::passed_over;
}

/// From a GradScaler's check on, gradients are results. It skips the step if it finds Inf or NaN.
void examine_gradients(const Context& context, const TaintedOperands& operands) {
  for (const Value& input : context.observed.step.inputs) input.storage->unscaled = true;
  for (const TaintedOperand& operand : operands) {
    if (operand.by_stats)
      context.say(operand.by_stats->provenance,
                  in_result(operand.by_stats->provenance, operand.stats));
    for (const Source& source : operand.shadow ? operand.sources : Sources()) {
      const auto proof = source.non_finite ? std::nullopt : Proof::by_bound(source.harm);
      if (!proof) {
        context.say(source.provenance, in_result(source.provenance, operand.stats));
      } else if (operand.shadow->doubt) {
        context.say(source.provenance, *operand.shadow->doubt);
      } else {
        context.say(source.provenance, cleared(*proof, Effect::agrees, &context.observed.step));
      }
    }
  }
}

}  // namespace

void Analyzer::analyze(Step& step, int64_t held) {
  const Op& op = *step.op;
  begin(step.serial);
  Outcomes outcomes;
  if (step.allocates) {
    for (const Value& output : step.float_outputs()) output.storage->unwritten = output.numel;
    return;
  }
  if (step.released) {
    Storage& storage = *step.inputs[0].storage;
    raise_use(storage, Use::passed_over);
    taints_.retire(storage, /*alive=*/false, outcomes);
    storage.lineage = {};
    return origins.commit(outcomes);
  }
  // The ops inside have been analyzed; what is left is a fault in the custom op's own code.
  const auto unaccounted = [](const Value& output) {
    return has_non_finite(output) && !output.storage->tainted();
  };
  if (step.seen_inside && std::ranges::none_of(step.outputs, unaccounted)) return;
  if (step.outputs.empty()) {  // item(), or under an analysis a view
    for (const Value& input : step.inputs) {
      if (step.reads_out) raise_use(*input.storage, input.whole ? Use::read_out : Use::tested);
    }
    return;
  }
  if (op.is(kEndsScaledStep)) origins.end_postponement(nullptr);
  const bool checks_gradients = op.is(kChecksGradients);

  const Observed observed(step, &scanner_);
  const Context context{observed, origins, budget_, outcomes};
  c10::SmallVector<Flow, 1> flows(step.outputs.size());
  Uses uses;
  std::exception_ptr failure;
  {
    const NoHookGuard no_hook;
    TaintedOperands operands;
    try {
      observed.trace();
      operands = find_tainted(context, uses);
      if (checks_gradients) examine_gradients(context, operands);
      if (step.recorded && !operands.empty()) examine_result(context, operands[0]);
      if (!step.recorded && !step.collective) examine(context, operands, flows);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    for (const TaintedOperand& operand : operands) {
      for (const auto& taint :
           std::array<std::shared_ptr<Taint>, 2>{operand.by_stats, operand.shadow}) {
        if (taint && failure) context.say(taint->provenance, Unknown{&op, Obstacle::operand_lost});
        if (taint) uses.emplace_back(taint, use_of(step, *taint, operand));
      }
    }
  }

  for (const auto& [taint, use] : std::exchange(uses, {})) taint->use = std::max(taint->use, use);
  for (size_t i = 0; i < flows.size() && !step.recorded; ++i) {
    if (checks_gradients) flows[i].shadow = nullptr;
    taints_.write(step, step.outputs[i], std::move(flows[i]), outcomes);
  }
  origins.commit(std::exchange(outcomes, {}), &step);
  if (checks_gradients && std::ranges::any_of(step.outputs, has_non_finite))
    origins.end_postponement(&step);
  taints_.trim(held);
  origins.sweep();
  if (failure) std::rethrow_exception(failure);
}

void Analyzer::examine(const Context& context, const TaintedOperands& operands,
                       std::span<Flow> flows) {
  Step& step = context.observed.step;
  Detector detector(context.observed, settings_.shortcuts, settings_.replay_bytes);
  for (size_t i = 0; i < flows.size(); ++i) {
    Value& output = step.outputs[i];
    const Stats stats = stats_of(output);
    Flow& flow = flows[i];
    if (step.op->is_auxiliary(output.position) || (output.floating() && !output.ticket.stats)) {
      const Taint* main =
          flows[0].by_stats ? static_cast<Taint*>(flows[0].by_stats.get()) : flows[0].shadow.get();
      if (main != nullptr && has_non_finite(output))
        flow.by_stats = std::make_shared<StatsTaint>(Taint{main->provenance, stats, Use::consumed});
      continue;
    }
    if (output.garbage && operands.empty()) continue;
    const Signs signs = detector.detect(output);
    flow = Propagation(context, output, operands).run(signs);

    const Taint* taint =
        flow.by_stats ? static_cast<Taint*>(flow.by_stats.get()) : flow.shadow.get();
    if (taint != nullptr && settings_.reports_at_once && !taint->provenance->minor)
      context.say(
          taint->provenance,
          Fault{ending(Effect::in_output, Evidence::statistics, nullptr, stats), /*now=*/true});
    if (taint != nullptr && step.differentiated && has_non_finite(output) &&
        (stats.nan > 0 || !(output.mask || step.op->maps_elements())))
      origins.saved_for_backward = {taint->provenance, stats, step.training_step};
    const Storage& storage = *output.storage;
    const bool overwrites =
        storage.made_at != step.serial && !storage.unscaled && !storage.tainted();
    if (flow.by_stats && has_non_finite(output) && taint->provenance->diagnosis.backward &&
        !step.backward && overwrites)
      context.say(
          taint->provenance,
          Fault{ending(Effect::in_weights, Evidence::statistics, &step, stats), /*now=*/true});

    const auto computes = [&](const Value& input) {
      return !step.handling(input).any(Handling::copies | Handling::clamps);
    };
    if (output.floating() && c10::elementSize(output.dtype) > 1 &&
        (non_finite(stats) == 0 || (output.mask && only_neg_inf(stats))) &&
        peak(stats) > limits(output.dtype).max * settings_.near_miss &&
        (std::ranges::any_of(step.inputs, computes) || output.lineage.narrowed.index == step.index))
      note_near_miss(step, output, reach_of(stats, 1, output.mask), limits(output.dtype));
  }
}

void Analyzer::examine_result(const Context& context, const TaintedOperand& operand) {
  Step& step = context.observed.step;
  if (const auto& taint = operand.by_stats) {
    const std::optional<Proof> meant = taint->as_result(operand.stats);
    if (meant) context.say(taint->provenance, cleared(*meant, Effect::masked_result, &step));
    if (!meant) context.say(taint->provenance, in_result(taint->provenance, operand.stats));
  }
  if (!operand.shadow) return;
  const bool may_be_mask = operand.input->mask && operand.stats.nan == 0;
  const bool shows = non_finite(operand.stats) > 0 && !operand.by_stats && !may_be_mask;
  const auto is_wrong = [](const Source& source) { return source.harm > Harm::none; };
  const auto is_closed = [](const Source& source) { return source.provenance->closed(); };
  Sources sources = operand.sources;
  if (std::ranges::all_of(sources, is_closed)) return;
  if (shows && sources.size() == 1) {
    sources[0].harm = Harm::as_result;
  } else if (!operand.input->whole || !operand.shadow->surveyed ||
             std::ranges::none_of(sources, is_wrong)) {
    // What is wrong depends on the rows and the largest value of what is returned.
    Value& output = step.outputs[0];
    Signs signs;
    signs.format = output.floating() ? &limits(output.dtype) : nullptr;
    signs.peak = peak(operand.stats);
    const Flow flow = Propagation(context, output, {operand}).run(signs);
    sources = flow.shadow ? flow.shadow->sources_in(nullptr) : Sources();
  }
  for (const Source& source : sources | std::views::filter(is_wrong))
    context.say(source.provenance, in_result(source.provenance, operand.stats));
}

void Analyzer::retire_dead(int64_t serial) {
  Outcomes outcomes;
  taints_.retire_dead(serial, outcomes);
  origins.commit(std::exchange(outcomes, {}));
  origins.sweep();
}

void Analyzer::finish(bool cut_short) {
  Outcomes outcomes;
  taints_.cut_short |= cut_short;
  taints_.retire_all(outcomes);
  origins.commit(outcomes);
  origins.end_postponement(nullptr);
  origins.sweep(/*all=*/true);
}

bool Analyzer::thrown(Step& step, std::string_view message) {
  const NoHookGuard no_hook;
  taints_.cut_short = true;
  const auto diagnosis =
      diagnose_exception(Observed(step, &scanner_), message, settings_.replay_bytes);
  if (!diagnosis) return false;
  origins.commit(
      {{open(step, nullptr, *diagnosis), Fault{{.effect = Effect::threw,
                                                .evidence = Evidence::exception,
                                                .message = std::string(first_line(message))}}}});
  return true;
}

Provenance Analyzer::open(Step& step, const Value* output, Diagnosis diagnosis) {
  Outcomes none;
  return Context{Observed(step, &scanner_), origins, budget_, none}.open(output,
                                                                         std::move(diagnosis));
}

void Analyzer::judge_updates(const Step& step, const Updates& updates) {
  const auto report = [&](Cause cause, double share, Effect effect) {
    const Diagnosis diagnosis{
        .cause = cause, .value = share, .format = updates.format, .before_optimizer = true};
    origins.commit({{origins.describe(step, nullptr, diagnosis, /*minor=*/true),
                     Fault{ending(effect, Evidence::statistics, nullptr)}}});
  };
  // This needs no replay, which the fused optimizer of a real model is too large for.
  if (loses_epsilon(*step.optimizer, *updates.format) && updates.squared_to_zero > 0)
    report(Cause::lost_squares, updates.squared_to_zero, Effect::none);
  if (updates.unmoved >= kMostUpdatesLost)
    report(Cause::lost_updates, updates.unmoved, Effect::weights_unmoved);
}

void Analyzer::note_near_miss(Step& step, const Value& output, double largest,
                              const Limits& format) {
  if (largest <= format.max * settings_.near_miss || largest >= format.max) return;
  origins.commit(
      {{open(step, &output, {.cause = Cause::near_limit, .value = largest, .format = &format}),
        Clear{Proof::by_bound(largest, format.max).value(),
              ending(Effect::none, Evidence::statistics, &step)}}});
}

}  // namespace halfwatch::detail
