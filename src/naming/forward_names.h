#pragma once

#include <deque>
#include <map>

#include "core/name.h"
#include "torch_private/autograd.h"

namespace halfwatch::detail {

/// Gives an op of a backward pass the name of the forward op that it belongs to. Autograd numbers
/// the nodes that each thread makes, so an op's nodes are those numbered since the op before.
class ForwardNames {
 public:
  ForwardNames();

  /// For an op that has run.
  void add(const NamePtr& name) {
    if (has_made_nodes()) add_numbered(name);
  }
  /// Null outside a backward pass, and if the forward op was not seen.
  [[nodiscard]] const NamePtr* find(bool torchscript) const {
    return threads_.empty() ? nullptr : find_numbered(torchscript);
  }

 private:
  void add_numbered(const NamePtr& name);
  [[nodiscard]] const NamePtr* find_numbered(bool torchscript) const;

  struct Stretch {
    uint64_t end;  // past the number of its last node
    NamePtr name;
  };
  struct Thread {
    uint64_t begin;
    std::deque<Stretch> stretches{};
  };

  std::map<uint64_t, Thread> threads_;
  NodeNumber start_;  // the watch's own thread, and its first number
  NodeNumber last_;
};

}  // namespace halfwatch::detail
