#pragma once

#include <halfwatch/detail/forecast.h>

#include "remedy/footprint.h"

namespace halfwatch::detail {

Report simulate(const Computation& fn, c10::ScalarType target, Options options, Casts casts,
                Footprint* footprint);

}  // namespace halfwatch::detail
