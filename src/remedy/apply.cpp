// A planned op runs as usual, so that dtypes, strides, aliasing and autograd stay as they are, and
// again in fp32. Its output gets the rounded fp32 values, and the unrounded ones wait in a shadow
// for the next planned op.

#include <ATen/MemoryOverlap.h>
#include <fmt/format.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/remedy.h>

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "naming/filters.h"
#include "naming/host.h"
#include "naming/namer.h"
#include "remedy/wide_limits.h"
#include "render/words.h"
#include "scan/tensor.h"
#include "shadow/dense.h"
#include "shadow/replay.h"
#include "sources/frames.h"
#include "torch_private/no_hook.h"
#include "watch/collectives.h"

namespace halfwatch {
namespace detail {

class Enforcer final : public Listener {
 public:
  Enforcer(const Plan& plan, const Modules& model) {
    innermost = true;
    namer_.set_model(model);
    for (const Plan::Entry& entry : plan.entries) {
      const std::string where = fmt::format("plan entry {}", rules_.size() + 1);
      rules_.push_back({entry, checked_op_pattern(entry.op, where), names_a_module(entry.scope)});
    }
  }

  void handle(Call& call, Proceed proceed) override {
    if (call.inside_custom_op || call.op.is(kMetadata | kAllocates)) return proceed();
    Matches matches;
    std::optional<std::vector<c10::IValue>> wide;
    {
      const auto lock = lock_politely(mutex_);
      matches = match(call);
      if (!matches.empty()) wide = widened_args(call);
    }

    bool replaced = false;
    try {
      proceed();
    } catch (const std::exception&) {
      replaced = wide && run_instead(call, *wide);
      if (!replaced) throw;
    }
    if (!wide && !call.op.is(kMutates | kCollective)) return;
    const auto lock = lock_politely(mutex_);
    const NoHookGuard no_hook;
    const bool widened = wide && take_values(call, *wide);
    for (Rule* rule : matches) rule->hit |= widened || replaced;
    if (widened) return;
    for_each_mutated(call.op, call.args,
                     [&](const at::Tensor& tensor) { shadows_.follow(tensor); });
    // A collective writes after it has returned, and may write the very value that was there.
    if (!call.op.is(kCollective)) return;
    for (const at::Tensor& tensor : Collectives::targets(call)) shadows_.forget(tensor);
  }

  std::vector<Plan::Entry> unmatched() {
    const auto lock = lock_politely(mutex_);
    std::vector<Plan::Entry> entries;
    for (const Rule& rule : rules_) {
      if (!rule.hit) entries.push_back(rule.entry);
    }
    return entries;
  }

 private:
  struct Rule {
    Plan::Entry entry;
    std::string op;
    bool names_a_module;
    bool hit = false;
  };
  using Matches = c10::SmallVector<Rule*, 2>;

  [[nodiscard]] bool names_a_module(const std::string& pattern) const {
    const ModuleIndex* model = namer_.model();
    if (model == nullptr || model->naming() != ModuleTree::Naming::by_parameters) return false;
    return std::ranges::any_of(model->weights(), [&](const ModuleIndex::Weight& weight) {
      return within(weight.module->text, pattern) || glob(pattern, weight.module->text);
    });
  }

  Matches match(const Call& call) {
    const auto [entry, added] = by_op_.try_emplace(&call.op);
    for (size_t i = 0; added && i < rules_.size(); ++i) {
      // An ONNX node's scope has no other op.
      if (glob(rules_[i].op, call.op.name) || rules_[i].op.starts_with(kOnnx))
        entry->second.push_back(&rules_[i]);
    }
    Matches matches;
    if (entry->second.empty()) return namer_.skip(call), matches;
    const NamePtr name = namer_.name(call, {});
    for (Rule* rule : entry->second) {
      // A torch::nn op's module is not known yet; without `after`, it may be any.
      const bool here = settled(name)       ? glob(rule->entry.scope, text_of(name))
                        : rule->entry.after ? *rule->entry.after == name->after->text
                                            : rule->names_a_module;
      if (here) matches.push_back(rule);
    }
    return matches;
  }

  std::optional<std::vector<c10::IValue>> widened_args(const Call& call) {
    bool has_fp64 = false;
    for_each_input(call.op, call.args, [&](const at::Tensor& tensor, size_t /*position*/) {
      has_fp64 |= tensor.scalar_type() == at::kDouble && tensor.dim() > 0;
    });
    const NoHookGuard no_hook;
    return widen(call.op, call.args, has_fp64 ? at::kDouble : at::kFloat,
                 std::numeric_limits<int64_t>::max(),
                 [&](const at::Tensor& operand) { return shadows_.values(operand); });
  }

  /// For an op that throws in a narrow dtype only: the wide result, in the operands' dtype.
  static bool run_instead(Call& call, const std::vector<c10::IValue>& wide) {
    std::optional<at::ScalarType> narrow;
    bool needs_grad = false;
    for_each_input(call.op, call.args, [&](const at::Tensor& tensor, size_t /*position*/) {
      if (!narrow && tensor.is_floating_point() && tensor.itemsize() < 4)
        narrow = tensor.scalar_type();
      needs_grad |= tensor.requires_grad() && c10::GradMode::is_enabled();
    });
    if (!narrow || needs_grad || call.op.is(kMutates)) return false;
    const NoHookGuard no_hook;
    torch::jit::Stack results = wide;
    try {
      call.op.handle.value().callBoxed(results);
    } catch (const std::exception&) {
      return false;
    }

    for (const c10::IValue& result : results) {
      const bool real =
          result.isTensor() && result.toTensor().defined() && result.toTensor().is_floating_point();
      call.replacement->push_back(real ? result.toTensor().to(*narrow) : result);
    }
    call.results = *call.replacement;
    return true;
  }

  /// Returns whether any output got them.
  bool take_values(Call& call, std::vector<c10::IValue>& wide_args) {
    c10::SmallVector<std::pair<at::Tensor, size_t>, 2> outputs;
    for_each_output(call.op, call.args, call.results,
                    [&](const at::Tensor& tensor, size_t ordinal) {
                      if (is_plain(tensor) && !is_view(call.op, call.args, tensor))
                        outputs.emplace_back(tensor, ordinal);
                    });
    if (outputs.empty()) return false;
    widened_masks_ |= widen_limits(call, wide_args);
    const std::vector<at::Tensor> wide = try_op(call.op, wide_args);
    bool taken = false;
    for (const auto& [output, ordinal] : outputs) {
      if (ordinal >= wide.size() || wide[ordinal].sizes() != output.sizes()) continue;
      // A cast to fp64 is widened to fp32, which is no gain unless the operand had a shadow.
      if (output.itemsize() > wide[ordinal].itemsize() && !call.op.is(kCasts)) continue;
      if (at::has_internal_overlap(output) == at::MemOverlap::Yes) continue;
      output.copy_(widened_masks_ ? with_narrow_limit(wide[ordinal], output) : wide[ordinal]);
      if (output.is_floating_point() && output.itemsize() < 4)
        shadows_.write(output, wide[ordinal]);
      taken = true;
    }
    return taken;
  }

  std::mutex mutex_;
  std::vector<Rule> rules_;
  std::unordered_map<const Op*, Matches> by_op_;
  Namer namer_;
  Shadows<> shadows_;
  bool widened_masks_ = false;
};

}  // namespace detail

Apply::Apply(const Plan& plan, const Modules& model)
    : enforcer_(std::make_shared<detail::Enforcer>(plan, model)),
      frame_(detail::enter_listener(enforcer_)) {}

Apply::~Apply() {
  enforcer_->closed = true;
  detail::leave(frame_);
  if (asked_ || std::uncaught_exceptions() > 0) return;
  try {
    for (const Plan::Entry& entry : unmatched()) {
      TORCH_WARN(detail::printable(fmt::format("halfwatch: the plan entry {} in '{}' matched no op",
                                               entry.op, entry.scope)));
    }
  } catch (...) {  // NOLINT(bugprone-empty-catch): a warning handler may throw
  }
}

std::vector<Plan::Entry> Apply::unmatched() {
  asked_ = true;
  return enforcer_->unmatched();
}

}  // namespace halfwatch
