// forecast(): wherever a value would not fit the target format, the op gets a twin in that format,
// and so do the ops that read it. A second judge watches the twins, so a forecast acquits and
// blames by the same rules as a real run.

#include <ATen/TensorOperators.h>
#include <fmt/format.h>
#include <halfwatch/remedy.h>

#include <algorithm>

#include "hook/quiet.h"
#include "remedy/shadows.h"
#include "report/words.h"
#include "scan/summary.h"
#include "watch/session.h"

namespace halfwatch::detail {
namespace {

/// Constants this low are masks, and a converted model would use its own format's lowest value.
constexpr double kMaskConstant = -1e4;
constexpr double kMaskTensor = -1e9;
/// The highest value of fp32 or bf16 marks places too.
constexpr double kMarker = 1e38;

double largest_of(const Stats& stats, bool mask) {
  return !mask ? peak(stats) : stats.max >= kMarker ? 0 : std::fmax(stats.max, 0);
}

struct Twin : Shadowed {
  using Shadowed::Shadowed;

  bool mask = false;
  bool wide = false;       // the model keeps it in fp32 on purpose
  bool just_cast = false;  // to fp32, which in an fp32 run returns the tensor itself
  bool checked = false;
};

class Forecast final : public Analysis {
 public:
  Forecast(Session& session, at::ScalarType target)
      : session_(session),
        target_(target),
        format_(limits(target)),
        judge_(session.options, session.ledger, session.scanner, session.namer) {
    session.ledger.data.target = format_.name;
  }

  void before(Step& step) override {
    if (step.op->is(kMutates) && !step.op->is(kAllocates))
      prepared_.emplace(step.serial, twin_step(step));
  }

  void after(Step& step) override {
    auto early = prepared_.extract(step.serial);
    const Quiet quiet;
    if (step.index == 0) return step.makes_booleans ? twin_condition(step) : note_cast(step);
    const bool wide = stays_wide(step);
    const bool sound = check_operands(step, wide);
    const bool mask = has_mask(step);
    bool wanted = std::ranges::any_of(step.inputs,
                                      [&](const Value& input) { return has_twin(input.tensor); });
    bool broken = !sound;
    for (Value& output : step.outputs) {
      if (!output.ticket.stats) return;
      const Stats& stats = *output.ticket.stats;
      Twin& twin = *twins_[output.tensor];
      twin.checked = true;
      twin.wide = wide;
      twin.mask =
          mask && (stats.min <= kMaskConstant / 2 || stats.neg_inf > 0 || stats.max >= kMarker);
      const double largest = largest_of(stats, twin.mask);
      // What fails already is for the watch itself to report.
      broken |= stats.nan + stats.pos_inf > 0 || (stats.neg_inf > 0 && !twin.mask) ||
                c10::isComplexType(output.dtype);
      if (wide) {
        if (largest > format_.max && !note_given_) note_wide(step, largest);
        note_given_ = largest > format_.max;
        continue;
      }
      output.reach = static_cast<float>(largest / format_.max);
      wanted |= largest > format_.max || stats.min_abs <= format_.min_subnormal / 2;
      if (!step.op->is(kCopies)) judge_.note_near_miss(step, largest, format_);
    }
    if ((wanted || (!wide && needs_kernel(step))) && !broken) {
      Step twin = early ? std::move(early.mapped()) : twin_step(step);
      simulate(step, twin, wide);
    } else {
      for (const Value& output : step.outputs) twins_[output.tensor]->shadow.reset();
    }
  }

  void finish() override {
    twins_.sweep();
    judge_.finish();
    twins_.clear();
  }

 private:
  [[nodiscard]] bool has_twin(const at::Tensor& tensor) const {
    return !twins_.values(tensor).is_same(tensor);
  }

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
    if (!step.op->is(kCasts) || step.inputs.empty() || has_narrow_) return;
    Twin& twin = *twins_[step.inputs[0].tensor];
    twin.just_cast = !twin.wide && asks_for_fp32(step);
    twin.checked &= !std::exchange(twin.wide, false);
  }

  /// A condition that guards against a flushed value must see that value.
  void twin_condition(const Step& step) {
    if (step.results.size() != 1 || !step.results[0].isTensor()) return;
    const at::Tensor& condition = step.results[0].toTensor();
    if (!is_plain(condition) || is_view(*step.op, step.args, condition)) return;
    bool differs = false;
    std::vector<c10::IValue> args = step.args.vec();
    for (c10::IValue& arg : args) {
      if (!arg.isTensor() || !arg.toTensor().defined() || !has_twin(arg.toTensor())) continue;
      arg = twins_.values(arg.toTensor());
      differs = true;
    }
    if (differs) Judge::tested(twin_step(step));
    const auto twins =
        differs && !step.op->is(kMutates) ? in_fp64(*step.op, args) : std::vector<at::Tensor>();
    if (twins.size() == 1 && twins[0].sizes() == condition.sizes()) {
      twins_.write(condition, twins[0]);
    } else {
      twins_.follow(condition);
    }
  }

  static std::vector<at::Tensor> in_fp64(const Op& op, Arguments args) {
    return try_op(op, widen(op, args, at::kDouble, std::numeric_limits<int64_t>::max(),
                            [](const at::Tensor& operand) { return operand; }));
  }

  bool stays_wide(const Step& step) {
    size_t wide = 0;
    for (const Value& input : step.inputs) {
      Twin& twin = *twins_[input.tensor];
      wide += std::exchange(twin.just_cast, false) || twin.wide ? 1 : 0;
    }
    if (step.outputs.empty()) return false;
    const size_t bytes = encoding(format_of(step.outputs[0].dtype).value()).bytes;
    has_narrow_ |= bytes < 4;
    if (bytes != 4 || has_narrow_) return bytes >= 4;
    if (step.op->is(kCasts) && step.inputs.empty()) return asks_for_fp32(step);
    return wide > 0 && (!step.op->is(kMixes) || wide == step.inputs.size());
  }

  bool has_mask(const Step& step) {
    return std::ranges::any_of(scalars_of(*step.op, step.args),
                               [](double x) { return x <= kMaskConstant || x >= kMarker; }) ||
           std::ranges::any_of(step.inputs,
                               [&](const Value& input) { return twins_[input.tensor]->mask; });
  }

  /// Weights and inputs, when first read. Returns whether they all survive the cast.
  bool check_operands(Step& step, bool wide) {
    bool sound = true;
    for (Value& input : step.inputs) {
      Twin& twin = *twins_[input.tensor];
      const at::Tensor tensor = intact(step, input);
      if (twin.checked || (!tensor.defined() && !input.ticket.stats)) continue;
      twin.checked = input.whole;
      const Stats stats = input.ticket.stats ? *input.ticket.stats : session_.scanner.scan(tensor);
      twin.mask |= stats.neg_inf > 0 || stats.min <= kMaskTensor || stats.min >= kMarker;
      const double largest = largest_of(stats, twin.mask);
      const bool overflows = largest > format_.max;
      const bool vanishes =
          largest > 0 && largest <= format_.min_subnormal / 2 && !input.shape.empty();
      if ((wide && (has_narrow_ || input.storage->writer != nullptr)) || (!overflows && !vanishes))
        continue;
      const auto origin =
          session_.judge.originate(step, overflows ? Kind::overflow : Kind::underflow, "");
      const size_t position =
          std::min<size_t>(&input - step.inputs.data(), origin->finding.operands.size() - 1);
      const TensorSummary& operand = origin->finding.operands[position];
      origin->finding.reason =
          fmt::format("operand '{}', from {}, reaches {} and would not survive the cast to {}",
                      operand.name, operand.from, number(largest), format_.name);
      origin->finding.outputs.clear();
      origin->dtype = target_;
      session_.judge.convict(origin, {}, overflows ? "it would hold Inf" : "it would be all zero");
      origin->finding.remedy = "keep that tensor and this op in fp32, or rescale it";
      sound = false;
    }
    return sound;
  }

  void note_wide(Step& step, double largest) {
    const auto origin = session_.judge.originate(
        step, Kind::overflow,
        fmt::format("{} is past the {} limit", number(largest), format_.name));
    origin->finding.outputs.clear();
    origin->finding.consequence = fmt::format(
        "harmless only while the model keeps it in fp32: it reaches {}", number(largest));
    session_.ledger.note(origin);
  }

  [[nodiscard]] at::Tensor narrowed(const at::Tensor& values, bool mask) const {
    const at::Tensor wide = values.to(at::kDouble);
    return (mask ? wide.clamp_min(-format_.max / 2).masked_fill(wide >= kMarker, format_.max / 2)
                 : wide)
        .to(target_);
  }

  Value twin_value(const at::Tensor& narrow, const Value& real) {
    Value value(narrow, storages_[narrow], real.position);
    value.output = real.output;
    value.ticket.stats = session_.scanner.scan(narrow);
    value.storage->last_use = serial_;
    if (!real.output && value.storage->writer == nullptr) {
      value.storage->writer = real.storage->writer;
      value.storage->writer_index = real.storage->writer_index;
    }
    return value;
  }

  /// The step with its operands as the converted model would have them.
  Step twin_step(const Step& step) {
    const Quiet quiet;
    Step twin(*step.op);
    twin.serial = ++serial_;
    const auto convert = [&](const at::Tensor& operand) {
      const auto* input = std::ranges::find_if(
          step.inputs, [&](const Value& one) { return one.tensor.is_same(operand); });
      if (operand.defined() && operand.scalar_type() == at::kBool) return twins_.values(operand);
      if (input == step.inputs.end() || !operand.is_floating_point()) return operand;
      const Twin& state = *twins_[operand];
      const bool kept =
          state.wide || operand.itemsize() == 8 || (has_narrow_ && operand.itemsize() == 4);
      const at::Tensor narrow = has_twin(operand) ? twins_.values(operand)
                                : kept            ? operand.clone()
                                                  : narrowed(operand, state.mask);
      twin.inputs.push_back(twin_value(narrow, *input));
      return narrow;
    };
    for (const c10::IValue& arg : step.args) {
      if (arg.isTensorList()) {
        c10::List<at::Tensor> list;
        for (const at::Tensor& item : arg.toTensorVector()) list.push_back(convert(item));
        twin.kept_args.emplace_back(std::move(list));
      } else {
        twin.kept_args.push_back(arg.isTensor() ? convert(arg.toTensor()) : arg);
      }
    }
    return twin;
  }

  void simulate(const Step& step, Step& twin, bool wide) {
    twin.args = twin.kept_args;
    twin.index = step.index;
    twin.scope = step.scope;
    twin.frame = step.frame;
    twin.makes_integers = step.makes_integers;
    twin.excluded = step.excluded;
    const bool differs = std::ranges::any_of(
        step.inputs, [&](const Value& input) { return has_twin(input.tensor); });
    std::vector<at::Tensor> results;
    if (!wide && needs_kernel(step)) results = try_op(*step.op, twin.kept_args);
    if (results.empty() && differs) results = in_fp64(*step.op, twin.args);
    for (const Value& output : step.outputs) {
      Twin& state = *twins_[output.tensor];
      at::Tensor values = counterpart(results, output);
      if (!values.defined()) values = output.tensor;
      state.shadow.emplace(output.tensor,
                           wide ? values.to(output.dtype) : narrowed(values, state.mask));
      twin.outputs.push_back(twin_value(state.shadow->view(output.tensor), output));
    }
    judge_.judge(twin);
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      const Storage& judged = *twin.outputs[i].storage;
      if (!judged.taint && !judged.flush) twins_[step.outputs[i].tensor]->shadow.reset();
    }
  }

  Session& session_;
  at::ScalarType target_;
  const Limits& format_;
  Judge judge_;
  Shadows<Twin> twins_;
  ByStorage<Storage> storages_;  // the twins' own
  std::map<int64_t, Step> prepared_;
  int64_t serial_ = 0;
  bool has_narrow_ = false;  // the run is in 16 bits, so whatever it has in fp32 is so on purpose
  bool note_given_ = false;
};

}  // namespace

Report forecast(const Computation& fn, c10::ScalarType target, Options options) {
  if (!c10::isFloatingType(target) || c10::elementSize(target) > 2 || !format_of(target) ||
      target == at::kFloat8_e8m0fnu) {
    throw Error(
        fmt::format("forecast: the target must be fp16, bf16 or a signed fp8 format, not {}",
                    dtype_name(target)));
  }
  return analyse(fn, std::move(options),
                 [&](Session& session) { return std::make_shared<Forecast>(session, target); })
      .report;
}

}  // namespace halfwatch::detail
