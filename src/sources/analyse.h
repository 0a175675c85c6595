#pragma once

#include "watch/session.h"

namespace halfwatch::detail {

/// Runs `fn` under a synchronous watch, with the analysis that `make(session)` returns.
Watched<Tensors> analyse(const Computation& fn, Options options,
                         const std::function<std::shared_ptr<Analysis>(Session&)>& make);

}  // namespace halfwatch::detail
