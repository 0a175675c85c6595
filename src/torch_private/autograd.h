#pragma once

// Where autograd is on this thread.

#include <cstdint>
#include <optional>

namespace halfwatch::detail {

bool in_backward();

/// Whether the forward of a Python autograd Function is running, which may save any tensor.
bool in_autograd_function();

/// Autograd numbers the nodes that each thread makes.
struct NodeNumber {
  uint64_t thread;
  uint64_t number;

  bool operator==(const NodeNumber&) const = default;
};
bool has_made_nodes();
NodeNumber next_node();
/// Absent outside a backward pass.
std::optional<NodeNumber> running_node();
/// Whether that node is the one that TorchScript makes for the ops of many modules.
bool running_node_is_a_graph();

}  // namespace halfwatch::detail
