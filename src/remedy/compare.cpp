// compare(): every op runs again in fp64 on fp64 operands, which gives each tensor a shadow. Each
// shadow remembers the op whose rounding makes up most of its error, and that op is to blame if the
// error later grows past the tolerance and reaches the result.

#include <ATen/TensorOperators.h>
#include <fmt/format.h>
#include <halfwatch/remedy.h>

#include <algorithm>

#include "remedy/distance.h"
#include "remedy/search.h"
#include "scan/tensor.h"
#include "shadow/dense.h"
#include "shadow/replay.h"
#include "sources/analyse.h"
#include "torch_private/no_hook.h"

namespace halfwatch::detail {
namespace {

/// A rounding error that an op has blown up.
struct Ruin {
  Provenance culprit;
  int64_t index;  // of that op, which is the last on the culprit's trail
  double error;
  int unread = 0;  // tensors that it has ruined and that no op has read
  bool in_result = false;
};

struct Drift : Shadowed {
  using Shadowed::Shadowed;

  Provenance culprit;
  std::shared_ptr<Ruin> ruin;
  double relative = 0;
  double absolute = 0;
  bool read = false;
};

/// A sum with a wide accumulator is rounded once, so it is off by less than its last digit.
Cause cause_of_error(const Step& step, const Value& output, const Distance& error) {
  constexpr double kDigits = 8;
  const Limits& format = limits(output.dtype);
  const bool adds_narrow = step.op->is(kMixes | kReduces) && output.tensor.itemsize() == 2 &&
                           error.relative() > kDigits * format.epsilon &&
                           error.largest > kDigits * format.min_subnormal;
  return adds_narrow ? Cause::narrow_sum : Cause::rounding;
}

class Comparison final : public Analysis {
 public:
  Comparison(Session& session, double tolerance) : session_(session), tolerance_(tolerance) {}

  void before(Step& step) override {
    if (step.op->is(kMutates)) prepared_[step.serial] = prepare(step);
  }

  void after(Step& step) override {
    auto early = prepared_.extract(step.serial);
    const NoHookGuard no_hook;
    if (step.op->is(kCollective)) {
      for (const Value& output : step.outputs) drifts_.forget(output.tensor);
      return;
    }
    if (step.float_outputs().empty()) return follow_integers(step);
    if (step.index == 0) return;
    Observed(step, &session_.scanner).trace();
    const Operands operands = early ? std::move(early.mapped()) : prepare(step);
    const auto wide = try_op(*step.op, operands.shadows);
    const auto from_actual = operands.actual ? try_op(*step.op, operands.actual) : wide;
    const Inherited inherited = inherit(step);
    if (wide.empty() && !step.float_inputs().empty()) {
      session_.builder.warn(fmt::format(
          "{} cannot be run again in fp64, so its shadow restarts from the narrow result",
          step.op->name));
    }
    for (Value& output : step.float_outputs()) {
      const at::Tensor truth = counterpart(wide, output);
      if (truth.defined()) {
        track(step, output, with_masks(step, output, truth),
              with_masks(step, output, counterpart(from_actual, output)), inherited);
      } else {
        drifts_.follow(output.tensor);
      }
    }
  }

  /// An index that rounding has put out of range.
  void thrown(Step& step, std::string_view message) override {
    const NoHookGuard no_hook;
    const Provenance culprit = culprit_of_integers(step);
    if (!culprit || try_op(*step.op, with_true_integers(step)).empty()) return;
    session_.analyzer.origins.commit(
        {{culprit.through(step), Fault{{.effect = Effect::wide_run_does_not_throw,
                                        .evidence = Evidence::replay,
                                        .message = std::string(message)}}}});
  }

  void result(const at::Tensor& tensor) override {
    const NoHookGuard no_hook;
    has_results_ = true;
    const Drift* drift = drifts_.find(tensor);
    if (drift == nullptr || !drift->culprit) return;
    Distance distance;
    distance.add(tensor, drifts_.values(tensor));
    if (!too_far(distance)) return;
    const auto ruin = drift->ruin ? drift->ruin : new_ruin(drift->culprit, 0, distance);
    ruin->in_result = true;
    result_error_ = std::max(result_error_, distance.relative());
  }

  void finish() override {
    ReportBuilder& builder = session_.builder;
    const auto guilty = [&](const auto& ruin) {
      // Whether an Inf that no op read is a fault, the watch has judged.
      const bool harmless = std::isinf(ruin->error) && builder.first_finding() == nullptr;
      return has_results_ ? ruin->in_result : ruin->unread > 0 && !harmless;
    };
    const auto found = std::ranges::find_if(ruins_, guilty);
    // A range fault explains a wrong result by itself. A pole may be rounding's doing.
    const Origin* first = builder.first_finding();
    if (found != ruins_.end() && (first == nullptr || first->kind() == Kind::nan)) {
      const Ruin& ruin = **found;
      if (std::isinf(ruin.error)) {
        builder.retract([&](const Origin& origin) {
          return origin.kind() == Kind::nan && origin.record.index == ruin.index;
        });
      }
      session_.analyzer.origins.commit({{ruin.culprit, Fault{{.effect = Effect::far_from_wide,
                                                              .evidence = Evidence::replay,
                                                              .error = ruin.error,
                                                              .result_error = result_error_}}}});
    }
    for (const auto& ruin : std::exchange(ruins_, {})) {
      if (std::isinf(ruin->error) || first != nullptr) continue;
      const Ending harmless{
          .effect = Effect::not_in_result, .evidence = Evidence::replay, .error = ruin->error};
      session_.analyzer.origins.commit(
          {{ruin->culprit,
            Clear{Proof::assumed(Assumption::not_a_result), harmless, /*with_trail=*/true}}});
    }
    integers_.clear();
    drifts_.clear();
  }

 private:
  struct Operands {
    std::optional<std::vector<c10::IValue>> shadows;
    std::optional<std::vector<c10::IValue>> actual;  // absent if the same
  };
  struct Inherited {
    Provenance culprit;
    std::shared_ptr<Ruin> ruin;
  };

  /// A mask is meant to swallow what it is added to, as fp32's does, but fp64 would keep that.
  static at::Tensor with_masks(const Step& step, const Value& output, const at::Tensor& wide) {
    constexpr double kSwallowsInFp32 = 1e8;
    const double masked = -std::min(limits(output.dtype).max / 2, kSwallowsInFp32);
    if (!wide.defined() || !step.op->is(kAdds | kCopies) || output.tensor.itemsize() < 2 ||
        !output.mask) {
      return wide;
    }
    return output.tensor.to(at::kDouble).where(wide <= masked, wide);
  }

  [[nodiscard]] bool too_far(const Distance& distance) const {
    return distance.relative() > tolerance_ || distance.relative_largest() > 2 * tolerance_;
  }

  Operands prepare(const Step& step) {
    const NoHookGuard no_hook;
    constexpr int64_t kAny = std::numeric_limits<int64_t>::max();
    bool drifted = false;
    Operands operands;
    operands.shadows =
        widen(*step.op, step.args, at::kDouble, kAny, [&](const at::Tensor& operand) {
          at::Tensor values = drifts_.values(operand);
          drifted |= !values.is_same(operand);
          return values;
        });
    if (drifted)
      operands.actual = widen(*step.op, step.args, at::kDouble, kAny,
                              [](const at::Tensor& operand) { return operand; });
    return operands;
  }

  /// The arguments as the fp64 run would have them, integers included.
  std::optional<std::vector<c10::IValue>> with_true_integers(const Step& step) {
    if (step.opaque || !step.op->repeatable(step.args)) return std::nullopt;
    return wide_arguments(step, at::kDouble,
                          [&](const Value* input, const at::Tensor& given, size_t) {
                            if (given.is_floating_point())
                              return drifts_.values(given).to(at::kDouble, false, /*copy=*/true);
                            return (input != nullptr ? integers_.values(given) : given).clone();
                          });
  }

  Provenance culprit_of_integers(const Step& step) {
    for (const Value& input : step.inputs) {
      if (!input.floating() && integers_.has(input.tensor))
        return integers_.find(input.tensor)->culprit;
    }
    return {};
  }

  /// Integers that were cast from drifted values. They are not put into the shadow run, where a
  /// tie that fell the other way would count as an error.
  void follow_integers(const Step& step) {
    Provenance culprit = culprit_of_integers(step);
    if (!culprit && step.op->is(kCasts)) culprit = inherit(step).culprit;
    const auto wide = culprit && !step.op->is(kMutates) ? try_op(*step.op, with_true_integers(step))
                                                        : std::vector<at::Tensor>();
    for (const Value& output : step.outputs) {
      const at::Tensor truth = counterpart(wide, output);
      if (truth.defined() && !truth.equal(output.tensor)) {
        integers_.write(output.tensor, truth).culprit = culprit;
      } else {
        integers_.follow(output.tensor);
      }
    }
  }

  /// What the operand with the largest error brings along.
  Inherited inherit(const Step& step) {
    Inherited inherited;
    double most = 0;
    for (const Value& input : step.float_inputs()) {
      Drift* drift = drifts_.find(input.tensor);
      if (drift == nullptr) continue;
      if (drift->ruin && !std::exchange(drift->read, true)) --drift->ruin->unread;
      const double error = step.op->is(kAdds) ? drift->absolute : drift->relative;
      if (error <= most) continue;
      most = error;
      inherited = {drift->culprit, drift->ruin};
    }
    return inherited;
  }

  std::shared_ptr<Ruin> new_ruin(Provenance culprit, int64_t index, const Distance& distance) {
    return ruins_.emplace_back(
        std::make_shared<Ruin>(Ruin{std::move(culprit), index, distance.relative()}));
  }

  void track(Step& step, Value& output, const at::Tensor& truth, const at::Tensor& from_actual,
             const Inherited& inherited) {
    Distance total;
    total.add(output.tensor, truth);
    if (total.squares == 0 && drifts_.find(output.tensor) == nullptr) return;
    Distance own = total;
    Distance brought;
    if (inherited.culprit && from_actual.defined()) {
      own = {};
      own.add(output.tensor, from_actual);
      brought.add(from_actual, truth);
    }
    Drift& drift = drifts_.write(output.tensor, truth);
    if (!output.whole && total.relative() < drift.relative) return;
    drift.relative = total.relative();
    drift.absolute = std::sqrt(total.squares / static_cast<double>(output.numel));
    drift.read = step.op->is(kAuxiliary) && output.position > 0;
    drift.culprit = inherited.culprit;
    // Of two like errors the earlier is to blame, since widening the later one alone would not
    // help.
    if (!inherited.culprit || own.squares > 4 * brought.squares) {
      drift.culprit = session_.analyzer.origins.describe(
          step, &output, {.cause = cause_of_error(step, output, own), .value = own.largest},
          /*minor=*/true);
    }
    drift.ruin = !too_far(total)  ? nullptr
                 : inherited.ruin ? inherited.ruin
                                  : new_ruin(drift.culprit.through(step), step.index, total);
    if (drift.ruin && !drift.read) ++drift.ruin->unread;
  }

  Session& session_;
  double tolerance_;
  Shadows<Drift> drifts_;
  Shadows<Drift> integers_;
  std::map<int64_t, Operands> prepared_;
  std::vector<std::shared_ptr<Ruin>> ruins_;
  bool has_results_ = false;
  double result_error_ = 0;
};

}  // namespace

Report compare(const Computation& fn, Options options, double tolerance) {
  check_tolerance(tolerance);
  return analyse(fn, std::move(options),
                 [&](Session& session) { return std::make_shared<Comparison>(session, tolerance); })
      .report;
}

}  // namespace halfwatch::detail
