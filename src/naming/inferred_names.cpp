#include "naming/inferred_names.h"

#include <algorithm>

#include "core/recycle.h"
#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

constexpr size_t kMaxWaiting = 256;

std::string_view common_ancestor(std::string_view a, std::string_view b) {
  while (!within(b, a)) a = parent_of(a);
  return a;
}

void settle_name(Name& name, std::string_view text) {
  if (!std::exchange(name.settled, true)) name.text = text;
}

}  // namespace

InferredNames::Source InferredNames::source_of(const at::Tensor& tensor) const {
  const c10::StorageImpl* storage = storage_of(tensor);
  for (size_t i = waiting_.size(); i-- > 0;) {
    if (waiting_[i].output == storage) return static_cast<Source>(i);
  }
  return -reinterpret_cast<intptr_t>(storage) - 1;
}

[[gnu::flatten]] NamePtr InferredNames::name(const ModuleIndex& index, const Call& call,
                                             Arguments results) {
  const ModuleIndex::Weight* weight = nullptr;
  Sources inputs;
  for_each_input(call.op, call.args, [&](const at::Tensor& tensor, size_t /*position*/) {
    if (const ModuleIndex::Weight* found = index.find(tensor)) {
      if (weight == nullptr) weight = found;
    } else if (tensor.dim() > 0 && !is_exact(tensor)) {
      inputs.push_back(source_of(tensor));
    }
  });
  if (weight != nullptr) {
    const std::string& module = weight->module->text;
    // A weight that is cast first is about to scale the latest result.
    if (inputs.empty() && call.op.is(kCasts) && !waiting_.empty()) {
      inputs.push_back(static_cast<Source>(waiting_.size()) - 1);
    }
    if (call.op.is(kPointwise) && inputs.size() == 1) claim_norm(inputs[0], module);
    const bool again = last_ == weight->module;
    if (!waiting_.empty()) {
      settle_as(common_ancestor(again && !call.op.is(kPointwise) ? parent_of(module) : last_->text,
                                module));
    }
    last_ = weight->module;
    return last_;
  }
  if (waiting_.size() == kMaxWaiting) settle();
  const bool tensor = !results.empty() && results[0].isTensor() && results[0].toTensor().defined();
  auto name = make_recycled<Name>();
  name->settled = false;
  name->after = last_;
  Waiting& waiting =
      waiting_.emplace_back(name, &call.op, tensor ? storage_of(results[0].toTensor()) : nullptr);
  for (const Source input : inputs) waiting.inputs.push_back(input);
  return name;
}

/// Walks back from the scaled tensor, claiming each stretch of pointwise ops and reductions that
/// holds a reduction and starts from a single tensor.
[[gnu::noinline]] void InferredNames::claim_norm(Source scaled, const std::string& module) {
  Sources frontier = {scaled};
  Sources stretch;
  bool reduces = false;
  bool claimed = false;
  while (!frontier.empty()) {
    auto* const latest = std::ranges::max_element(frontier);
    if (*latest < 0) return;
    const Waiting& waiting = waiting_[*latest];
    if (!waiting.op->is(kPointwise | kReduces)) return;
    reduces |= waiting.op->is(kReduces);
    const bool leading_cast = claimed && stretch.empty() && waiting.op->is(kCasts);
    stretch.push_back(*latest);
    frontier.erase(latest);
    for (const Source input : waiting.inputs) {
      if (std::ranges::find(frontier, input) == frontier.end()) frontier.push_back(input);
    }
    if (frontier.size() == 1 && (reduces || leading_cast)) {
      for (const Source member : stretch) settle_name(*waiting_[member].name, module);
      if (leading_cast) return;
      stretch.clear();
      reduces = false;
      claimed = true;
    }
  }
}

[[gnu::noinline]] void InferredNames::settle_as(std::string_view module) {
  for (const Waiting& waiting : waiting_) settle_name(*waiting.name, module);
  waiting_.clear();
}

void InferredNames::settle() { settle_as(parent_of(last_->text)); }

}  // namespace halfwatch::detail
