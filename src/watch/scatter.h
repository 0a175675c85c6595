#pragma once

// In-place ops such as index_copy_, which write a few elements of a large tensor: a token into a
// KV cache. Their cost must follow what they write, so only that is scanned, at its source.

#include "trace/step.h"

namespace halfwatch::detail {

/// The argument that the op copies into a much larger `self`, if it is such an op.
std::optional<size_t> scattered_argument(const Op& op, Arguments args);

/// Before such a step is analyzed. If all that it read is sound, it becomes a write of the source's
/// values to some part of `self`. Else it gets all of `self` after all, unless that is lost or
/// larger than `most_bytes`.
void resolve_scatter(Step& step, Scanner& scanner, int64_t most_bytes);

}  // namespace halfwatch::detail
