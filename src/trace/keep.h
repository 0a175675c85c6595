#pragma once

// Steps that outlive their calls, and what they can still read.

#include "trace/step.h"

namespace halfwatch::detail {

/// Why a step is kept.
enum class Until : uint8_t {
  /// It holds all its tensors' memory, and is charged for what the program is likely to free soon.
  analyzed,
  /// It holds its operands', and is charged for all of it. Weights take only what room is spare.
  replayed,
};

/// Lets the step outlive its call. It holds memory but no tensors, so no autograd graph. What it
/// does not hold it can read for as long as the program keeps it.
void keep(const StepPtr& step, Budget& budget, Until until);

/// Of a kept step's operands.
int64_t bytes_held(const Step& step);
/// The step holds nothing from now on.
void let_go(Step& step);

/// Whether the memory is the program's own, which no reference keeps alive, as from from_blob().
bool is_lent(const at::Tensor& tensor);

/// A copy of more than this costs more than a wait for steps that are long past.
inline constexpr int64_t kLargeCopy = int64_t{1} << 20;

/// What is about to happen to a storage. By default, anything.
struct Write {
  static Write to(const at::Tensor& view, int64_t serial);

  int64_t serial = -1;
  int64_t begin = 0;  // the bytes that it lies between
  int64_t end = std::numeric_limits<int64_t>::max();
  int64_t bytes = std::numeric_limits<int64_t>::max();  // how many it changes
};

/// The last waiting step that had better be judged before the write than be given a copy: it views
/// far more than is written, as of a cache, or its elements have not reached the host yet.
StepPtr keeper_to_wait_for(const Storage& storage, const Write& write);

/// Gives every kept step that may yet read what is written a copy of what it views, unless that is
/// larger than `most_bytes`. `last` may have such a copy already.
void save_for_keepers(Storage& storage, const Write& write, int64_t most_bytes,
                      const Value* last = nullptr);

/// A tensor with the elements that the op saw, or an undefined one if they are lost. In a kept step
/// it may be in fp32, for a narrower value.
at::Tensor intact(const Step& step, const Value& value);

/// Whether all of them are intact.
bool has_operands(const Step& step);

/// All that the storage holds now, in the dtype that was written last. Undefined if it is gone.
at::Tensor contents(const Storage& storage);

}  // namespace halfwatch::detail
