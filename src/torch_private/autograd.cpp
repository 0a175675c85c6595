#include "torch_private/autograd.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

namespace halfwatch::detail {

bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

bool in_autograd_function() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !state.get_fw_grad_mode() && !state.get_inference_mode();
}

bool has_made_nodes() { return at::sequence_number::peek() != 0; }

NodeNumber next_node() {
  return {at::RecordFunction::currentThreadId(), at::sequence_number::peek()};
}

std::optional<NodeNumber> running_node() {
  const auto node = torch::autograd::get_current_node();
  if (!node) return std::nullopt;
  return NodeNumber{node->thread_id(), node->sequence_nr()};
}

bool running_node_is_a_graph() {
  const auto node = torch::autograd::get_current_node();
  return node && node->name().ends_with("DifferentiableGraphBackward");
}

}  // namespace halfwatch::detail
