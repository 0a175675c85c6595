#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace halfwatch::detail {

/// Innermost first.
using ReturnAddresses = std::vector<uintptr_t>;

/// This thread's innermost ones. To unwind takes microseconds, so a stack that the thread has had
/// before is recognised instead, by the return addresses that lie in the same places.
std::shared_ptr<const ReturnAddresses> return_addresses();

}  // namespace halfwatch::detail
