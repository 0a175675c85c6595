// Putting an origin and its verdict into words.

#include <fmt/format.h>

#include <algorithm>

#include "hook/host.h"

#include "scan/tensor.h"
#include "verdict/capture.h"
#include "verdict/judge.h"

namespace halfwatch::detail {
namespace {

std::string remedy_for(const Origin& origin) {
  const Finding& finding = origin.finding;
  const std::string_view op = std::string_view(finding.op).substr(finding.op.rfind(':') + 1);
  // The stretch to widen ends at the op that absorbs the value, or first turns it into NaN.
  const auto end = std::ranges::find_if(origin.trail, [](const Record& record) {
    return record.outputs.empty() ||
           record.outputs[0].stats.pos_inf + record.outputs[0].stats.neg_inf == 0;
  });
  const Record* last = finding.kind == Kind::overflow && end != origin.trail.end() ? &*end
                       : origin.trail.empty() ? nullptr
                                              : &origin.trail.back();
  const std::string stretch =
      last != nullptr ? fmt::format("{} .. {}", op, last->op->short_name()) : std::string(op);
  const bool wide = origin.dtype == at::kFloat || origin.dtype == at::kDouble;
  switch (finding.kind) {
    case Kind::overflow:
    case Kind::underflow:
    case Kind::collapse:
    case Kind::near_miss:
      if (origin.dtype == at::kHalf) return fmt::format("compute {} in fp32, or use bf16", stretch);
      if (wide || origin.dtype == at::kBFloat16) {
        return fmt::format("rescale the operands of {}: fp32 has no more range to offer", op);
      }
      return "scale the tensor into the fp8 range before the cast, or keep it in 16 bits";
    case Kind::nan:
      return fmt::format(
          "keep the operands of {} in its domain; compare() shows if rounding put them outside",
          op);
    case Kind::bad_input:
      return finding.received ? "merge the reports of all ranks to see where it was born"
                              : "repair that tensor; if a cast made it infinite, keep it in fp32";
    case Kind::uninitialized:
      return "read only the part that was written, or allocate it with zeros()";
    default:
      return finding.remedy;
  }
}

}  // namespace

std::string chain(const std::vector<Record>& trail, std::string_view effect) {
  constexpr size_t kShown = 6;
  if (trail.empty()) return std::string(effect);
  std::string text;
  for (size_t i = 0; i + 1 < trail.size(); ++i) {
    if (i < kShown - 1) text += fmt::format("{} -> ", trail[i].op->short_name());
    if (i == kShown - 1) text += "... -> ";
  }
  return fmt::format("{}{} (op {}): {}", text, trail.back().op->short_name(), trail.back().index,
                     effect);
}

TensorSummary Judge::describe_operand(Step& step, Value& input, bool brief) {
  const Storage& storage = *input.storage;
  TensorSummary summary{
      dtype_name(input.dtype), {input.shape.begin(), input.shape.end()}, {}, {}, {}};
  if (const Stats* stats = brief ? known(input) : measure(step, input)) summary.stats = *stats;
  if (input.position < step.op->parameters.size())
    summary.name = step.op->parameters[input.position].name;
  const at::Tensor tensor = recover(input);
  const ModuleIndex* model = namer_.model();
  if (storage.writer != nullptr) {
    summary.from = storage.received
                       ? fmt::format("another process, by {}", storage.writer->name)
                       : fmt::format("{} (op {})", storage.writer->name, storage.writer_index);
  } else if (const auto* weight =
                 model != nullptr && tensor.defined() && !brief ? model->find(tensor) : nullptr) {
    summary.from = weight->name;
  } else {
    summary.from = storage.unwritten ? "aten::empty" : "outside the watch";
  }
  return summary;
}

std::shared_ptr<Origin> Judge::originate(Step& step, Kind kind, std::string reason, bool brief) {
  constexpr size_t kMostOperands = 8;
  auto origin = std::make_shared<Origin>();
  Finding& finding = origin->finding;
  finding.kind = kind;
  finding.op = step.op->name;
  finding.index = step.index;
  finding.source = step.frame != nullptr ? locate(*step.frame) : step.source;
  finding.reason = std::move(reason);
  // A sum of masks recurs in every layer of healthy models, and on a GPU each scan here is a wait.
  const bool unscanned = brief || kind == Kind::near_miss || step.op->is(kAdds);
  for (Value& input : std::span(step.inputs).first(std::min(step.inputs.size(), kMostOperands))) {
    finding.operands.push_back(describe_operand(
        step, input, unscanned && (brief || !input.tensor.defined() || !input.tensor.is_cpu())));
  }
  finding.outputs = expand(record_of(step)).outputs;
  origin->scope = step.scope;
  origin->before = ledger_.recent();
  origin->excluded = step.excluded;
  origin->copied = step.op->is(kCopies);
  origin->dtype = !step.outputs.empty()  ? step.outputs[0].dtype
                  : !step.inputs.empty() ? step.inputs[0].dtype
                                         : at::kHalf;
  finding.remedy = remedy_for(*origin);
  if (!brief && (kind != Kind::near_miss || options_.strict)) origin->snapshot = snapshot(step);
  return origin;
}

void Judge::convict(const std::shared_ptr<Origin>& origin, std::vector<Record> trail,
                    std::string_view effect) {
  if (std::exchange(origin->convicted, true)) return;
  origin->trail = std::move(trail);
  origin->finding.consequence = chain(origin->trail, effect);
  origin->finding.remedy = remedy_for(*origin);
  ledger_.convict(origin);
}

std::optional<Snapshot> Judge::snapshot(Step& step) {
  if (options_.capture_dir.empty()) return std::nullopt;
  Snapshot snapshot{step.op, {}, step.autocast, {}};
  for (const Value& output : step.outputs)
    snapshot.outputs.push_back(output.ticket.stats.value_or(Stats()));
  const bool saved = !step.before_write.empty();
  const bool whole =
      saved || (step.args_whole && std::ranges::all_of(step.inputs, [&](const Value& input) {
                  return !input.saved.defined() && intact(step, input).defined();
                }));
  if (whole)
    snapshot.args = saved ? step.before_write : copy_operands(step.args, options_.capture_bytes);
  return snapshot;
}

}  // namespace halfwatch::detail
