#pragma once

#include <halfwatch/detail/forecast.h>

#include <map>

#include "ops/op.h"

namespace halfwatch::detail {

/// What a simulated call has touched.
struct Footprint {
  std::map<const void*, WeakTensor> read;  // floating-point tensors from before the call
  std::vector<WeakStorage> made;           // of which the dead may have been dropped
  bool repeatable = true;  // it wrote into none of the first, drew no numbers and made no input
};

Report simulate(const Computation& fn, c10::ScalarType target, Options options, Casts casts,
                Footprint* footprint);

}  // namespace halfwatch::detail
