#pragma once

#include "verdict/observed.h"

namespace halfwatch::detail {

/// Why the step's op threw. Absent unless both its message and its operands show the cause. Needs a
/// NoHookGuard.
std::optional<Diagnosis> diagnose_exception(const Observed& observed, std::string_view message,
                                            int64_t budget);

}  // namespace halfwatch::detail
