// forecast(): wherever a value would not fit the target format, the op is simulated in that format,
// and so are the ops that read it. A second analyzer watches the simulation, so a forecast clears
// and blames by the same rules as a real run.

#include <ATen/TensorOperators.h>
#include <fmt/format.h>
#include <halfwatch/remedy.h>

#include <algorithm>

#include "core/summary.h"
#include "scan/tensor.h"
#include "shadow/dense.h"
#include "shadow/replay.h"
#include "sources/analyse.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

/// In place of the limit of fp32 or bf16, a converted model would use its own format's.
double largest_of(const Stats& stats, bool mask) {
  const bool marks = stats.max >= kWideLimit;
  return marks  ? std::fmax(stats.min > -kWideLimit && !mask ? -stats.min : 0, 0)
         : mask ? std::fmax(stats.max, 0)
                : peak(stats);
}

struct Simulated : Shadowed {
  using Shadowed::Shadowed;

  bool wide = false;       // the model keeps it in fp32 on purpose
  bool just_cast = false;  // to fp32, which in an fp32 run returns the tensor itself
  bool checked = false;
};

class Forecast final : public Analysis {
 public:
  Forecast(Session& session, at::ScalarType target, Casts casts)
      : session_(session),
        target_(target),
        narrows_all_(casts == Casts::narrowed),
        format_(limits(target)),
        analyzer_(session.settings(), session.builder, session.scanner, session.namer) {
    session.builder.data.target = format_.name;
  }

  void before(Step& step) override {
    if (step.op->is(kMutates) && !step.op->is(kAllocates))
      prepared_.emplace(step.serial, narrow_step(step));
  }

  void after(Step& step) override {
    auto early = prepared_.extract(step.serial);
    const NoHookGuard no_hook;
    if (step.outputs.empty()) return note_cast(step);
    if (step.op->is(kAllocates | kCollective)) {
      for (const Value& output : step.outputs) simulated_.forget(output.tensor);
      return;
    }
    Observed(step, &session_.scanner).trace();
    const bool wide = stays_wide(step);
    const bool sound = check_operands(step, wide);
    bool wanted = std::ranges::any_of(
        step.inputs, [&](const Value& input) { return simulated_.has(input.tensor); });
    bool broken = !sound || step.opaque;
    for (Value& output : step.float_outputs()) {
      if (!output.ticket.stats) return;
      const Stats& stats = *output.ticket.stats;
      Simulated& state = *simulated_[output.tensor];
      state.checked = true;
      state.wide = wide;
      const double largest = largest_of(stats, output.mask);
      // What fails already is for the watch itself to report.
      broken |= stats.nan > 0 || (infinite(stats) > 0 && !output.mask);
      if (wide) {
        if (largest > format_.max && !note_given_) note_wide(step, largest);
        note_given_ = largest > format_.max;
        continue;
      }
      output.reach = static_cast<float>(largest / format_.max);
      wanted |= peak(stats) > format_.max || stats.min_abs <= format_.min_subnormal / 2;
      if (!step.op->is(kCopies)) analyzer_.note_near_miss(step, output, largest, format_);
    }
    if ((wanted || (!wide && needs_kernel(step))) && !broken) {
      Step simulation = early ? std::move(early.mapped()) : narrow_step(step);
      simulate(step, simulation, wide);
    } else {
      for (const Value& output : step.outputs) simulated_.forget(output.tensor);
    }
  }

  void finish() override {
    simulated_.sweep();
    analyzer_.finish();
    simulated_.clear();
    storages_.clear();
  }

 private:
  /// What goes wrong inside a norm kernel shows neither in its operands' range nor in its result's.
  [[nodiscard]] bool needs_kernel(const Step& step) const {
    return step.op->is(kNormalizes) && !step.op->is(kMutates) && c10::elementSize(target_) == 2;
  }

  static bool asks_for_fp32(const Step& step) {
    for (size_t i = 0; i < step.args.size(); ++i) {
      if (step.op->parameters[i].dtype && step.args[i].isInt())
        return step.args[i].toScalarType() == at::kFloat;
    }
    return false;
  }

  /// In an fp32 run, the cast into a model's fp32 stretch and the cast back both do nothing.
  void note_cast(const Step& step) {
    if (has_narrow_ || narrows_all_) return;
    if (!step.op->is(kCasts) || step.inputs.empty() || !step.inputs[0].floating()) return;
    Simulated& state = *simulated_[step.inputs[0].tensor];
    state.just_cast = !state.wide && asks_for_fp32(step);
    state.checked &= !std::exchange(state.wide, false);
  }

  static std::vector<at::Tensor> in_fp64(const Op& op, Arguments args) {
    return try_op(op, widen(op, args, at::kDouble, std::numeric_limits<int64_t>::max(),
                            [](const at::Tensor& operand) { return operand; }));
  }

  bool stays_wide(const Step& step) {
    if (step.float_outputs().empty()) return false;
    ptrdiff_t wide = 0;
    for (const Value& input : step.float_inputs()) {
      Simulated& state = *simulated_[input.tensor];
      // A mask is cast to the dtype of the scores, which says nothing of what that will be.
      wide += (std::exchange(state.just_cast, false) && !input.mask) || state.wide ? 1 : 0;
    }
    const size_t bytes = encoding(format_of(step.float_outputs().front().dtype).value()).bytes;
    if (narrows_all_) return bytes > 4;
    has_narrow_ |= bytes < 4;
    if (bytes != 4 || has_narrow_) return bytes >= 4;
    const ptrdiff_t operands = std::ranges::distance(step.float_inputs());
    if (step.op->is(kCasts) && operands == 0) return asks_for_fp32(step);
    return wide > 0 && (!step.op->is(kMixes) || wide == operands);
  }

  /// Weights and inputs, when first read. Returns whether they all survive the cast.
  bool check_operands(Step& step, bool wide) {
    bool sound = true;
    for (Value& input : step.float_inputs()) {
      Simulated& state = *simulated_[input.tensor];
      const at::Tensor tensor = intact(step, input);
      if (state.checked || (!tensor.defined() && !input.ticket.stats)) continue;
      state.checked = input.whole;
      const Stats stats = *Observed(step, &session_.scanner).exactly(input);
      const double largest = largest_of(
          stats, input.storage->lineage.mask || stats.neg_inf > 0 || stats.min <= -kWideLimit);
      const bool overflows = largest > format_.max;
      const bool vanishes =
          largest > 0 && largest <= format_.min_subnormal / 2 && !input.shape.empty();
      if ((wide && (has_narrow_ || input.storage->writer != nullptr)) || (!overflows && !vanishes))
        continue;
      const Provenance provenance = session_.analyzer.open(
          step, nullptr,
          {.cause = overflows ? Cause::operand_too_large : Cause::operand_too_small,
           .value = largest,
           .format = &format_,
           .operand = static_cast<size_t>(&input - step.inputs.data())});
      provenance->record.outputs.clear();
      session_.analyzer.origins.commit({{provenance, Fault{{.effect = Effect::lost_in_cast}}}});
      sound = false;
    }
    return sound;
  }

  void note_wide(Step& step, double largest) {
    const Provenance provenance = session_.analyzer.open(
        step, nullptr, {.cause = Cause::kept_wide, .value = largest, .format = &format_});
    provenance->record.outputs.clear();
    const Proof fits = Proof::by_bound(largest, limits(Format::fp64).max).value();
    session_.analyzer.origins.commit({{provenance, cleared(fits, Effect::stays_wide, &step)}});
  }

  [[nodiscard]] at::Tensor narrowed(const at::Tensor& values) const {
    const at::Tensor wide = values.to(at::kDouble);
    const at::Tensor marks = (wide.abs() >= kWideLimit) & (wide.abs() <= limits(at::kFloat).max);
    return wide.where(~marks, wide.sign() * format_.max).to(target_);
  }

  Value narrow_value(const at::Tensor& narrow, const Value& real) {
    Value value(narrow, storages_[narrow], real.position, real.item);
    value.output = real.output;
    if (value.floating()) value.ticket.stats = session_.scanner.scan(narrow);
    value.storage->last_use = serial_;
    if (!real.output && value.storage->writer == nullptr) {
      const Storage& original = *real.storage;
      Lineage from = original.lineage;
      from.narrowed = {};
      if (original.writer != nullptr)
        value.storage->end_write(*original.writer, original.writer_index, value, value.ticket.stats,
                                 from);
    }
    return value;
  }

  /// The step with its operands as the converted model would have them.
  Step narrow_step(const Step& step) {
    const NoHookGuard no_hook;
    Step simulation(*step.op);
    simulation.serial = ++serial_;
    simulation.kept = std::make_shared<Step::Kept>();
    simulation.kept->scalars = step.scalars();
    const std::vector<c10::IValue> args =
        arguments_with(step, [&](const Value* input, const at::Tensor& operand, size_t) {
          if (input == nullptr || step.opaque) return operand;
          const bool kept = !input->floating() || simulated_[operand]->wide ||
                            operand.itemsize() == 8 || (has_narrow_ && operand.itemsize() == 4);
          const at::Tensor narrow = simulated_.has(operand) ? simulated_.values(operand)
                                    : kept                  ? operand.clone()
                                                            : narrowed(operand);
          simulation.inputs.push_back(narrow_value(narrow, *input));
          return narrow;
        });
    simulation.kept->args.assign(args.begin(), args.end());
    simulation.args = simulation.kept->args;
    return simulation;
  }

  void simulate(const Step& step, Step& simulation, bool wide) {
    simulation.index = step.index;
    simulation.scope = step.scope;
    simulation.frame = step.frame;
    simulation.backward = step.backward;
    simulation.excluded = step.excluded;
    const bool differs = std::ranges::any_of(
        step.inputs, [&](const Value& input) { return simulated_.has(input.tensor); });
    std::vector<at::Tensor> results;
    if (!wide && needs_kernel(step)) results = try_op(*step.op, simulation.args.vec());
    if (results.empty() && differs) results = in_fp64(*step.op, simulation.args);
    for (const Value& output : step.outputs) {
      Simulated& state = *simulated_[output.tensor];
      at::Tensor values = counterpart(results, output);
      if (!values.defined()) values = output.tensor;
      state.shadow.emplace(output.tensor,
                           wide || !output.floating() ? values.to(output.dtype) : narrowed(values));
      simulation.outputs.push_back(narrow_value(state.shadow->view(output.tensor), output));
    }
    analyzer_.analyze(simulation);
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      const Storage& judged = *simulation.outputs[i].storage;
      const bool masks = judged.lineage.mask && infinite(*judged.stats) > 0;
      if (!judged.tainted() && !masks) simulated_.forget(step.outputs[i].tensor);
    }
  }

  Session& session_;
  at::ScalarType target_;
  bool narrows_all_;
  const Limits& format_;
  Analyzer analyzer_;
  Shadows<Simulated> simulated_;
  Storages storages_;  // the simulation's own
  std::map<int64_t, Step> prepared_;
  int64_t serial_ = 0;
  bool has_narrow_ = false;  // the run is in 16 bits, so whatever it has in fp32 is so on purpose
  bool note_given_ = false;
};

}  // namespace

Report forecast(const Computation& fn, c10::ScalarType target, Options options, Casts casts) {
  if (!c10::isFloatingType(target) || c10::elementSize(target) > 2 || !format_of(target) ||
      encoding(*format_of(target)).sign == 0) {
    throw Error(
        fmt::format("forecast: the target must be fp16, bf16 or a signed fp8 format, not {}",
                    dtype_name(target)));
  }
  return analyse(
             fn, std::move(options),
             [&](Session& session) { return std::make_shared<Forecast>(session, target, casts); })
      .report;
}

}  // namespace halfwatch::detail
