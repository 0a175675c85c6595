// compare(): every op runs again in fp64 on fp64 operands, which gives each tensor a shadow. Each
// shadow remembers the op whose rounding makes up most of its error, and that op is to blame if the
// error later grows past the tolerance and reaches the result.

#include <ATen/TensorOperators.h>
#include <fmt/format.h>
#include <halfwatch/remedy.h>

#include <algorithm>

#include "hook/quiet.h"
#include "remedy/shadows.h"
#include "report/words.h"
#include "watch/session.h"

namespace halfwatch::detail {
namespace {

/// A rounding error that an op has blown up.
struct Ruin {
  std::shared_ptr<Origin> culprit;
  Record where;
  double error;
  int unread = 0;  // tensors that it has ruined and that no op has read
  bool in_result = false;
};

struct Drift : Shadowed {
  using Shadowed::Shadowed;

  std::shared_ptr<Origin> culprit;
  std::shared_ptr<Ruin> ruin;
  double relative = 0;
  double absolute = 0;
  bool read = false;
};

class Comparison final : public Analysis {
 public:
  Comparison(Session& session, double tolerance) : session_(session), tolerance_(tolerance) {}

  void before(Step& step) override {
    if (step.op->is(kMutates)) prepared_[step.serial] = prepare(step);
  }

  void after(Step& step) override {
    auto early = prepared_.extract(step.serial);
    if (step.index == 0 || step.outputs.empty()) return;
    const Quiet quiet;
    const Operands operands = early ? std::move(early.mapped()) : prepare(step);
    const auto wide = try_op(*step.op, operands.shadows);
    const auto from_actual = operands.actual ? try_op(*step.op, operands.actual) : wide;
    const Inherited inherited = inherit(step);
    if (wide.empty() && !step.inputs.empty()) {
      session_.ledger.warn(fmt::format(
          "{} cannot be run again in fp64, so its shadow restarts from the narrow result",
          step.op->name));
    }
    for (Value& output : step.outputs) {
      const at::Tensor truth = counterpart(wide, output);
      if (truth.defined()) {
        track(step, output, with_masks(step, output, truth),
              with_masks(step, output, counterpart(from_actual, output)), inherited);
      } else {
        drifts_.follow(output.tensor);
      }
    }
  }

  void result(const at::Tensor& tensor) override {
    const Quiet quiet;
    has_results_ = true;
    const Drift* drift = drifts_.find(tensor);
    if (drift == nullptr || !drift->culprit) return;
    Distance distance;
    distance.add(tensor, drifts_.values(tensor));
    if (!too_far(distance)) return;
    const auto ruin = drift->ruin ? drift->ruin : new_ruin(drift->culprit, {}, distance);
    ruin->in_result = true;
    result_error_ = std::max(result_error_, distance.relative());
  }

  void finish() override {
    Ledger& ledger = session_.ledger;
    const auto guilty = [&](const auto& ruin) {
      // Whether an Inf that no op read is a fault, the watch has judged.
      const bool acquitted = std::isinf(ruin->error) && ledger.first_finding() == nullptr;
      return has_results_ ? ruin->in_result : ruin->unread > 0 && !acquitted;
    };
    const auto found = std::ranges::find_if(ruins_, guilty);
    // A range fault explains a wrong result by itself. A pole may be rounding's doing.
    const Origin* first = ledger.first_finding();
    if (found != ruins_.end() && (first == nullptr || first->finding.kind == Kind::nan)) {
      const Ruin& ruin = **found;
      if (std::isinf(ruin.error)) {
        ledger.retract([&](const Origin& origin) {
          return origin.finding.kind == Kind::nan && origin.finding.index == ruin.where.index;
        });
      }
      const std::string result = has_results_ && std::isfinite(result_error_)
                                     ? fmt::format("; the result is {} off", percent(result_error_))
                                     : "";
      session_.judge.convict(ruin.culprit, trail_of(ruin), effect_of(ruin) + result);
    }
    for (const auto& ruin : ruins_) {
      if (ruin->culprit->convicted || std::isinf(ruin->error) || first != nullptr) continue;
      ruin->culprit->finding.consequence =
          chain(trail_of(*ruin), effect_of(*ruin) + ", but not the result");
      ledger.note(ruin->culprit);
    }
    drifts_.clear();
  }

 private:
  struct Operands {
    std::optional<std::vector<c10::IValue>> shadows;
    std::optional<std::vector<c10::IValue>> actual;  // absent if the same
  };
  struct Inherited {
    std::shared_ptr<Origin> culprit;
    std::shared_ptr<Ruin> ruin;
  };

  static std::string percent(double share) { return fmt::format("{}%", number(100 * share)); }

  /// A mask is meant to swallow what it is added to, as fp32's does, but fp64 would keep that.
  static at::Tensor with_masks(const Step& step, const Value& output, const at::Tensor& wide) {
    constexpr double kSwallowsInFp32 = 1e8;
    const double masked = -std::min(limits(output.dtype).max / 2, kSwallowsInFp32);
    const Stats stats = output.ticket.stats.value_or(Stats());
    if (!wide.defined() || !step.op->is(kAdds | kCopies) || output.tensor.itemsize() < 2 ||
        !(stats.min <= masked || stats.neg_inf > 0)) {
      return wide;
    }
    return output.tensor.to(at::kDouble).where(wide <= masked, wide);
  }

  static std::vector<Record> trail_of(const Ruin& ruin) {
    const bool elsewhere =
        ruin.where.op != nullptr && ruin.where.index != ruin.culprit->finding.index;
    return elsewhere ? std::vector{ruin.where} : std::vector<Record>();
  }

  static std::string effect_of(const Ruin& ruin) {
    return std::isinf(ruin.error)
               ? "the output is Inf or NaN where the fp64 run's is finite"
               : fmt::format("the output is {} off the fp64 run's", percent(ruin.error));
  }

  [[nodiscard]] bool too_far(const Distance& distance) const {
    return distance.relative() > tolerance_ || distance.relative_largest() > 2 * tolerance_;
  }

  Operands prepare(const Step& step) const {
    const Quiet quiet;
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

  /// What the operand with the largest error brings along.
  Inherited inherit(const Step& step) {
    Inherited inherited;
    double most = 0;
    for (const Value& input : step.inputs) {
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

  std::shared_ptr<Ruin> new_ruin(std::shared_ptr<Origin> culprit, Record where,
                                 const Distance& distance) {
    return ruins_.emplace_back(
        std::make_shared<Ruin>(Ruin{std::move(culprit), std::move(where), distance.relative()}));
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
      const std::string format = dtype_name(output.dtype);
      drift.culprit = session_.judge.originate(
          step, Kind::precision_loss,
          fmt::format(
              "rounding to {} moves values by up to {}, and later ops depend on what is lost",
              format, number(own.largest)),
          /*brief=*/true);
      drift.culprit->finding.remedy = fmt::format(
          "keep the result of {} in fp32, up to the op that amplifies its error", step.op->name);
    }
    drift.ruin = !too_far(total)  ? nullptr
                 : inherited.ruin ? inherited.ruin
                                  : new_ruin(drift.culprit, record_of(step), total);
    if (drift.ruin && !drift.read) ++drift.ruin->unread;
  }

  Session& session_;
  double tolerance_;
  Shadows<Drift> drifts_;
  std::map<int64_t, Operands> prepared_;
  std::vector<std::shared_ptr<Ruin>> ruins_;
  bool has_results_ = false;
  double result_error_ = 0;
};

}  // namespace

Report compare(const Computation& fn, Options options, double tolerance) {
  if (!(tolerance > 0)) throw Error(fmt::format("tolerance must be above 0, not {}", tolerance));
  return analyse(fn, std::move(options),
                 [&](Session& session) { return std::make_shared<Comparison>(session, tolerance); })
      .report;
}

}  // namespace halfwatch::detail
