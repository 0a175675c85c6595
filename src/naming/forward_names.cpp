#include "naming/forward_names.h"

#include <algorithm>

namespace halfwatch::detail {
namespace {

constexpr size_t kMostStretches = 65536;
constexpr size_t kMostThreads = 256;

}  // namespace

ForwardNames::ForwardNames() : start_(next_node()), last_(start_) {}

void ForwardNames::add_numbered(const NamePtr& name) {
  const auto [id, end] = next_node();
  if (std::exchange(last_, {id, end}) == NodeNumber{id, end}) return;
  if (threads_.size() == kMostThreads && !threads_.contains(id)) threads_.erase(threads_.begin());
  Thread& thread =
      threads_.try_emplace(id, id == start_.thread ? start_.number : end - 1).first->second;
  std::deque<Stretch>& stretches = thread.stretches;
  if (end <= (stretches.empty() ? thread.begin : stretches.back().end)) return;
  if (!stretches.empty() && stretches.back().name == name) stretches.pop_back();
  stretches.push_back({end, name});
  if (stretches.size() <= kMostStretches) return;
  thread.begin = stretches.front().end;
  stretches.pop_front();
}

const NamePtr* ForwardNames::find_numbered(bool torchscript) const {
  const auto node = running_node();
  if (!node) return nullptr;
  const auto thread = threads_.find(node->thread);
  if (thread == threads_.end() || node->number < thread->second.begin) return nullptr;
  if (torchscript && running_node_is_a_graph()) return nullptr;
  const std::deque<Stretch>& stretches = thread->second.stretches;
  const auto found = std::ranges::upper_bound(stretches, node->number, {}, &Stretch::end);
  return found != stretches.end() ? &found->name : nullptr;
}

}  // namespace halfwatch::detail
