#include "naming/forward_names.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/function.h>

#include <algorithm>

namespace halfwatch::detail {
namespace {

constexpr size_t kMostStretches = 65536;
constexpr size_t kMostThreads = 256;

std::pair<uint64_t, uint64_t> next_node() {
  return {at::RecordFunction::currentThreadId(), at::sequence_number::peek()};
}

}  // namespace

ForwardNames::ForwardNames() : start_(next_node()), last_(start_) {}

void ForwardNames::add_numbered(const NamePtr& name) {
  const auto [id, end] = next_node();
  if (std::exchange(last_, {id, end}) == std::pair(id, end)) return;
  if (threads_.size() == kMostThreads && !threads_.contains(id)) threads_.erase(threads_.begin());
  Thread& thread =
      threads_.try_emplace(id, id == start_.first ? start_.second : end - 1).first->second;
  std::deque<Stretch>& stretches = thread.stretches;
  if (end <= (stretches.empty() ? thread.begin : stretches.back().end)) return;
  if (!stretches.empty() && stretches.back().name == name) stretches.pop_back();
  stretches.push_back({end, name});
  if (stretches.size() <= kMostStretches) return;
  thread.begin = stretches.front().end;
  stretches.pop_front();
}

const NamePtr* ForwardNames::find_numbered(bool torchscript) const {
  const auto node = torch::autograd::get_current_node();
  if (!node) return nullptr;
  const auto thread = threads_.find(node->thread_id());
  if (thread == threads_.end() || node->sequence_nr() < thread->second.begin) return nullptr;
  // TorchScript makes one such node for the ops of many modules.
  if (torchscript && node->name().ends_with("DifferentiableGraphBackward")) return nullptr;
  const std::deque<Stretch>& stretches = thread->second.stretches;
  const auto found = std::ranges::upper_bound(stretches, node->sequence_nr(), {}, &Stretch::end);
  return found != stretches.end() ? &found->name : nullptr;
}

}  // namespace halfwatch::detail
