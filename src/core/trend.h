#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace halfwatch::detail {

struct Reading {
  int64_t step;
  double headroom;
};

/// The step at which the headroom is used up, if the latest readings show a steady climb that is
/// well on its way there. They must be finite, and in the order of their steps.
std::optional<int64_t> foresee_overflow(std::span<const Reading> readings);

}  // namespace halfwatch::detail
