#pragma once

// Which tensors the program still holds when a watch ends. A storage lives on for many reasons: a
// view keeps its base, autograd keeps operands, and so does a watch. So the tensors themselves are
// noted, for the storages that hold a suspect or may turn out to.

#include <vector>

#include "watch/pipeline.h"

namespace halfwatch::detail {

/// For an op that has run.
void note_tensors(Pipeline& watch, const Call& call);
void note_view(Pipeline& watch, const at::Tensor& operand, const at::Tensor& view);

/// Drops the watch's weak reference to it.
void forget_tensor(Pipeline& watch, const at::Tensor& tensor);

/// The tensors that the program holds, and in which a suspect may have done harm. Unless this is
/// the `only_watch`, another may be what keeps a storage alive.
std::vector<at::Tensor> outliving_suspects(Pipeline& watch, bool only_watch);

}  // namespace halfwatch::detail
