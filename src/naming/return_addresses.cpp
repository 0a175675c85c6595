#include "naming/return_addresses.h"

#include <c10/util/flat_hash_map.h>
#include <unwind.h>

#include <algorithm>
#include <bit>

namespace halfwatch::detail {
namespace {

constexpr size_t kMostFrames = 40;

/// A return address, and where on the stack it lies.
struct Slot {
  uintptr_t place;
  uintptr_t address;
  bool operator==(const Slot&) const = default;
};

// In another stack than the one it was found in, the place may lie in any variable.
[[gnu::no_sanitize_address, gnu::no_sanitize_thread]] bool holds(const Slot& slot) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return *reinterpret_cast<const uintptr_t*>(slot.place) == slot.address;
}

/// The frames above `base`.
std::vector<Slot> unwind(uintptr_t base) {
  std::pair<uintptr_t, std::vector<Slot>> walk{base, {}};
  walk.second.reserve(kMostFrames);
  _Unwind_Backtrace(
      [](_Unwind_Context* context, void* data) {
        auto& [lowest, slots] = *static_cast<decltype(walk)*>(data);
        // Where x86's call instruction puts it.
        const Slot slot{_Unwind_GetCFA(context) - sizeof(uintptr_t), _Unwind_GetIP(context)};
        if (slot.address != 0 && (slot.place >= lowest || !slots.empty())) slots.push_back(slot);
        return slots.size() < kMostFrames ? _URC_NO_REASON : _URC_END_OF_STACK;
      },
      &walk);
  return std::move(walk.second);
}

/// A tree of the stacks seen, from the innermost frame outwards. A place is read only once the
/// frames below it have matched, and those decide where it is.
class KnownStacks {
 public:
  [[nodiscard]] std::shared_ptr<const ReturnAddresses> find(uintptr_t base) const {
    const auto root = roots_.find(base);
    for (uint32_t i = root != roots_.end() ? root->second : kNone; i != kNone;) {
      const Node& node = nodes_[i];
      if (!holds(node.slot)) {
        i = node.other;
      } else if (node.outer == i + 1) {
        ++i;  // as it mostly is, which the processor can run ahead with
      } else if (node.outer != kNone) {
        i = node.outer;
      } else {
        return stacks_.at(i);
      }
    }
    return nullptr;
  }

  void add(uintptr_t base, const std::vector<Slot>& slots,
           std::shared_ptr<const ReturnAddresses> stack) {
    if (nodes_.size() > kMostNodes) *this = {};
    nodes_.reserve(std::bit_ceil(nodes_.size() + slots.size()));  // so that `link` stays valid
    uint32_t* link = &roots_.emplace(base, kNone).first->second;
    uint32_t last = kNone;
    for (const Slot& slot : slots) {
      while (*link != kNone && nodes_[*link].slot != slot) link = &nodes_[*link].other;
      if (*link == kNone) {
        *link = static_cast<uint32_t>(nodes_.size());
        nodes_.push_back({slot});
      }
      last = *link;
      link = &nodes_[last].outer;
    }
    stacks_[last] = std::move(stack);
  }

 private:
  static constexpr uint32_t kNone = UINT32_MAX;
  static constexpr size_t kMostNodes = 60000;

  struct Node {
    Slot slot;
    uint32_t outer = kNone;
    uint32_t other = kNone;  // another caller of the frame below
  };

  ska::flat_hash_map<uintptr_t, uint32_t> roots_;
  std::vector<Node> nodes_;
  ska::flat_hash_map<uint32_t, std::shared_ptr<const ReturnAddresses>> stacks_;  // by last node
};

/// Null once the thread's destructors have run, since later ones may still run ops.
KnownStacks* known_stacks() {
  thread_local bool gone = false;
  if (gone) return nullptr;
  thread_local struct Known : KnownStacks {
    ~Known() { gone = true; }
  } known;
  return &known;
}

}  // namespace

[[gnu::noinline]] std::shared_ptr<const ReturnAddresses> return_addresses() {
  const auto base = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  KnownStacks* const known = known_stacks();
  if (auto found = known != nullptr ? known->find(base) : nullptr) return found;
  const std::vector<Slot> slots = unwind(base);
  auto stack = std::make_shared<ReturnAddresses>(slots.size());
  std::ranges::transform(slots, stack->begin(), &Slot::address);
  // Other processors, and signal handlers, keep return addresses elsewhere.
  if (known != nullptr && !slots.empty() && std::ranges::all_of(slots, holds))
    known->add(base, slots, stack);
  return stack;
}

}  // namespace halfwatch::detail
