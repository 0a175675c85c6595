#pragma once

// Transformers make a few huge activations, and which layer makes them depends on the input: in
// flan-t5-small the third or the seventh, and the other then stays below a seventieth of that. No
// margin covers such a jump, so the largest outlier of a matmul is planted in each of its like.

#include "repair/observer.h"

namespace halfwatch::detail {

/// Empty if everything fits as it is, or no matmul has an outlier.
Experiment::Planted outliers_to_plant(const Graph& graph, const Facts& facts, const Room& room);

/// `facts`, with ranges that also cover those of `more`.
Facts with_ranges_of(Facts facts, const Facts& more);

}  // namespace halfwatch::detail
