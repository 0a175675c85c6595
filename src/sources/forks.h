#pragma once

namespace halfwatch::detail {

/// From now on, a forked child ends its copies of the watches, and tells their parents if it runs
/// an op.
void prepare_for_forks();

}  // namespace halfwatch::detail
