#pragma once

// The objects that torch.distributed's ops take and return.

#include <ATen/core/ivalue.h>

#include <optional>

namespace halfwatch::detail {

using Work = c10::intrusive_ptr<torch::CustomClassHolder>;

/// Null if there is none among the values.
Work work_in(c10::ArrayRef<c10::IValue> values);
bool is_completed(const Work& work);
/// Makes this thread's current stream wait for it.
void synchronize(const Work& work);

/// This process's rank in the process group among the values, if there is one.
std::optional<int> rank_in(c10::ArrayRef<c10::IValue> values);

}  // namespace halfwatch::detail
