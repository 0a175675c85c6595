#pragma once

// Before memory is overwritten or freed: what the steps that may be replayed still need of it.

#include "watch/pipeline.h"

namespace halfwatch::detail {

/// An in-place op keeps a copy of what it overwrites if it may have to be replayed, and so do the
/// earlier steps that read it.
void before_write(Pipeline& watch, Step& step);
/// Before anything may happen to the tensor's storage.
void before_change(Pipeline& watch, const at::Tensor& tensor, std::optional<void*> stream = {});
/// Analyzes the waiting steps that had better not get a copy of what is written.
void analyze_keepers(Pipeline& watch, const Storage& storage, const Write& write);
/// The program may free such memory once the op has returned. Of a large tensor, such as a weight,
/// it is trusted for as long as the program keeps the tensor.
void copy_lent_memory(Pipeline& watch, Step& step);

}  // namespace halfwatch::detail
