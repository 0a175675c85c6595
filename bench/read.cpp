#include "read.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "read.cpp"
#include <hwy/foreach_target.h>  // must precede highway.h
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace bench::HWY_NAMESPACE {

uint64_t read_all(const void* data, size_t bytes) {
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::ScalableTag<uint64_t> d;
  const size_t n = hn::Lanes(d);
  const auto* words = static_cast<const uint64_t*>(data);
  auto a = hn::Zero(d);
  auto b = hn::Zero(d);
  for (size_t i = 0; i + 4 * n <= bytes / 8; i += 4 * n) {
    a = hn::Or(a, hn::Or(hn::Load(d, words + i), hn::Load(d, words + i + n)));
    b = hn::Or(b, hn::Or(hn::Load(d, words + i + 2 * n), hn::Load(d, words + i + 3 * n)));
  }
  return hn::GetLane(hn::SumOfLanes(d, hn::Or(a, b)));
}

}  // namespace bench::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace bench {

HWY_EXPORT(read_all);

uint64_t read_all(const void* data, size_t bytes) {
  return HWY_DYNAMIC_DISPATCH(read_all)(data, bytes);
}

}  // namespace bench
#endif
