// Wherever a value would not fit the target format, the op is simulated in that format, and so are
// the ops that read it. A second analyzer watches the simulation, so a forecast clears and blames
// by the same rules as a real run.

#include "remedy/simulation.h"

#include <ATen/TensorOperators.h>
#include <fmt/format.h>

#include <algorithm>

#include "core/summary.h"
#include "ops/casts.h"
#include "remedy/throws.h"
#include "remedy/unfused.h"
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

class Simulation final : public Analysis {
 public:
  Simulation(Session& session, at::ScalarType target, Casts casts, Footprint* footprint)
      : session_(session),
        target_(target),
        narrows_all_(casts == Casts::narrowed),
        format_(limits(target)),
        analyzer_(session.settings(), session.builder, session.scanner, session.namer),
        throws_(target, analyzer_, session.scanner),
        footprint_(footprint) {
    session.builder.data.target = format_.name;
  }

  void before(Step& step) override {
    if (step.op->is(kMutates) && !step.op->is(kAllocates))
      prepared_.emplace(step.serial, narrow_step(step));
  }

  void after(Step& step) override {
    auto early = prepared_.extract(step.serial);
    const NoHookGuard no_hook;
    if (footprint_ != nullptr) footprint_->add(step);
    if (step.outputs.empty() && changes_device_only(*step.op)) return;
    const Throws::Sources sources = throws_.follow(step, kept_wide(step), lends_wide(step));
    if (step.outputs.empty()) return note_cast(step);
    if (step.op->is(kAllocates | kCollective)) {
      for (const Value& output : step.outputs) simulated_.forget(output.tensor);
      return;
    }
    Observed(step, &session_.scanner).trace();
    const bool wide = stays_wide(step);
    if (!narrows_all_ && c10::elementSize(target_) == 2 && !(wide && step.op->is(kCasts))) {
      if (const std::string why = throws_.foresee(step, sources); !why.empty()) doubt(step, why);
    }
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
        const bool fits = largest <= format_.max && (largest == 0 || largest >= format_.min_normal);
        if (!fits && !note_given_ && !has_narrow_ && output.dtype == at::kFloat) {
          doubt(step,
                "its result fits only if the cast before it is to fp32, and not to the model's "
                "dtype");
        }
        note_given_ = !fits;
        continue;
      }
      // An export may take an op apart. A node is past that.
      const double inside = narrows_all_ && !step.op->is(kMutates) && !is_onnx_node(step.scope)
                                ? peak_inside(*step.op, step.args, output.tensor)
                                : 0;
      output.reach = static_cast<float>(std::max(largest, inside) / format_.max);
      // ONNX has an op of its own for a layer norm.
      if (inside > format_.max && largest <= format_.max && !step.op->name.ends_with("layer_norm"))
        blame_inside(step, inside);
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

  void result(const at::Tensor& tensor) override {
    if (!is_plain(tensor) || !simulated_.has(tensor)) return;
    const NoHookGuard no_hook;
    Step step(result_op());
    step.serial = ++serial_;
    step.recorded = true;
    const at::Tensor narrow = simulated_.values(tensor);
    Value& value = step.outputs.emplace_back(narrow, storages_[narrow], 0);
    value.ticket.stats = session_.scanner.scan(narrow);
    value.storage->last_use = step.serial;
    step.inputs.push_back(value);
    analyzer_.analyze(step);
    analyzer_.returned(/*tensors=*/true, /*non_finite_numbers=*/false);
    if (covers_storage(tensor)) simulated_.forget(tensor);
  }

  void finish() override {
    // Autograd keeps tensors that the program cannot reach.
    for (const WeakTensor& weak : suspects_) {
      auto alive = weak.lock();
      if (!alive || alive->requires_grad()) continue;
      const at::Tensor tensor(std::move(alive));
      if (tensor.is_floating_point() && tensor.storage().use_count() == 1) result(tensor);
    }
    simulated_.sweep();
    analyzer_.finish();
    simulated_.clear();
    storages_.clear();
  }

 private:
  /// What goes wrong inside a norm, or a kernel that has no model, shows neither in its operands'
  /// range nor in its result's.
  [[nodiscard]] bool needs_kernel(const Step& step) const {
    const Op& op = *step.op;
    const bool plain =
        op.is(kPointwise | kCopies | kMixes | kAttention | kSoftmax | kReduces | kExact);
    return (op.is(kNormalizes) || op.hides_in_fp16() || !plain) && !op.is(kMutates) &&
           op.repeatable(step.args) && !step.float_inputs().empty() &&
           c10::elementSize(target_) == 2;
  }

  void doubt(const Step& step, std::string_view why) {
    if (step.excluded) return;
    session_.builder.unobserved(
        step.op->name,
        fmt::format("{}; give forecast the model, so that it can run it in {}", why, format_.name));
  }

  /// For each input, whether the model has it in fp32 on purpose.
  c10::SmallVector<bool, 3> kept_wide(const Step& step) {
    c10::SmallVector<bool, 3> kept;
    for (const Value& input : step.inputs) {
      const Simulated& state = *simulated_[input.tensor];
      kept.push_back(has_narrow_ || state.wide || (state.just_cast && !input.mask));
    }
    return kept;
  }

  bool lends_wide(const Step& step) {
    const at::Tensor* lender = dtype_lender(step);
    if (lender == nullptr) return false;
    const Simulated& state = *simulated_[*lender];
    return state.wide || state.just_cast || asks_for_fp32(step);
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

  void blame_inside(Step& step, double largest) {
    const Provenance provenance = session_.analyzer.open(
        step, nullptr, {.cause = Cause::kept_wide, .value = largest, .format = &format_});
    provenance->record.outputs.clear();
    session_.analyzer.origins.commit({{provenance, Fault{{.evidence = Evidence::bound}}}});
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
      if (!judged.tainted()) continue;
      std::erase_if(suspects_, std::mem_fn(&WeakTensor::expired));
      suspects_.emplace_back(step.outputs[i].tensor.getIntrusivePtr());
    }
  }

  Session& session_;
  at::ScalarType target_;
  bool narrows_all_;
  const Limits& format_;
  Analyzer analyzer_;
  Throws throws_;
  Footprint* footprint_;
  Shadows<Simulated> simulated_;
  Storages storages_;  // the simulation's own
  std::map<int64_t, Step> prepared_;
  std::vector<WeakTensor> suspects_;  // which are results if they outlive the call
  int64_t serial_ = 0;
  bool has_narrow_ = false;  // the run is in 16 bits, so whatever it has in fp32 is so on purpose
  bool note_given_ = false;
};

}  // namespace

Report simulate(const Computation& fn, c10::ScalarType target, Options options, Casts casts,
                Footprint* footprint) {
  if (!c10::isFloatingType(target) || c10::elementSize(target) > 2 || !format_of(target) ||
      encoding(*format_of(target)).sign == 0) {
    throw Error(
        fmt::format("forecast: the target must be fp16, bf16 or a signed fp8 format, not {}",
                    dtype_name(target)));
  }
  return analyse(fn, std::move(options),
                 [&](Session& session) {
                   return std::make_shared<Simulation>(session, target, casts, footprint);
                 })
      .report;
}

Report simulate(const Computation& fn, c10::ScalarType target, Options options, Casts casts) {
  return simulate(fn, target, std::move(options), casts, nullptr);
}

}  // namespace halfwatch::detail
