#include "shadow/layout.h"

#include <algorithm>

namespace halfwatch::detail {

Parts::Parts(int64_t count, bool all) : count_(count), words_((count + 63) / 64) {
  if (all) invert();
}

void Parts::invert() {
  for (uint64_t& word : words_) word = ~word;
  if (count_ % 64 != 0) words_.back() &= (uint64_t{1} << (count_ % 64)) - 1;
}

Parts Parts::repeated(int64_t times) const {
  Parts more(count_ * times);
  for_each([&](int64_t part) {
    for (int64_t done = 0; done < times; done += 64)
      more.add(part * times + done, ~uint64_t{0} >> std::max<int64_t>(64 - (times - done), 0));
  });
  return more;
}

Parts& Parts::operator|=(const Parts& other) {
  std::ranges::transform(words_, other.words_, words_.begin(), std::bit_or());
  return *this;
}

Parts& Parts::operator&=(const Parts& other) {
  std::ranges::transform(words_, other.words_, words_.begin(), std::bit_and());
  return *this;
}

int64_t Parts::size() const {
  int64_t count = 0;
  for (const uint64_t word : words_) count += word == 0 ? 0 : std::popcount(word);
  return count;
}

std::optional<int64_t> Parts::first() const {
  const auto word = std::ranges::find_if(words_, std::identity());
  if (word == words_.end()) return std::nullopt;
  return 64 * (word - words_.begin()) + std::countr_zero(*word);
}

Layout::Dims Layout::merged(const Dims& dims) {
  Dims fewer;
  for (const Dim& dim : dims) {
    if (dim.size == 1) continue;
    if (!fewer.empty() && dim.stride == fewer.back().size * fewer.back().stride &&
        dim.part_stride == fewer.back().size * fewer.back().part_stride) {
      fewer.back().size *= dim.size;
    } else {
      fewer.push_back(dim);
    }
  }
  if (fewer.empty()) fewer.push_back({1, 1, 0});
  return fewer;
}

Layout::Layout(const Cut& cut, at::IntArrayRef strides, int64_t offset) : offset_(offset) {
  const auto stride_of = [&](const Axis& axis) {
    return axis.dim == Axis::kBroadcast ? 0 : strides[axis.dim] * axis.step;
  };
  int64_t below = 1;
  for (const Axis& axis : cut.parts | std::views::reverse)
    parts_.push_back({axis.size, stride_of(axis), std::exchange(below, below * axis.size)});
  for (const Axis& axis : cut.inner | std::views::reverse)
    inner_.push_back({axis.size, stride_of(axis), 0});
  by_memory_ = parts_;
  by_memory_.append(inner_.begin(), inner_.end());
  // A stride of zero comes last, so that runs are as long as they can be.
  std::ranges::sort(by_memory_, {},
                    [](const Dim& dim) { return static_cast<uint64_t>(dim.stride) - 1; });
  for (Dims* dims : {&parts_, &inner_, &by_memory_}) *dims = merged(*dims);
}

void Layout::for_each_run(c10::function_ref<void(const Run&)> fn) const {
  const Dims& dims = by_memory_;
  Run run{offset_, dims[0].stride, dims[0].size, 0, dims[0].part_stride};
  std::array<int64_t, 64> at{};  // each has at least two elements, so there are no more
  for (size_t d = 0; d < dims.size();) {
    fn(run);
    for (d = 1; d < dims.size(); ++d) {
      const int64_t move = ++at[d] < dims[d].size ? 1 : 1 - std::exchange(at[d], 0);
      run.offset += move * dims[d].stride;
      run.part += move * dims[d].part_stride;
      if (move == 1) break;
    }
  }
}

int64_t Layout::first_of(int64_t part) const {
  int64_t offset = offset_;
  for (size_t d = 0; d + 1 < parts_.size(); part /= parts_[d++].size)
    offset += part % parts_[d].size * parts_[d].stride;
  return offset + part * parts_.back().stride;
}

std::vector<int64_t> Layout::offsets(std::span<const int64_t> parts) const {
  int64_t each = 1;
  for (const Dim& dim : inner_) each *= dim.size;
  std::vector<int64_t> all(parts.size() * each);
  if (each == 1 && parts_.size() == 1) {
    std::ranges::transform(parts, all.begin(),
                           [&](int64_t part) { return offset_ + part * parts_[0].stride; });
    return all;
  }
  int64_t* next = all.data();
  for (const int64_t part : parts) {
    int64_t* const first = next;
    *next++ = first_of(part);
    for (const Dim& dim : inner_) {
      const int64_t block = next - first;
      for (int64_t i = block; i < block * dim.size; ++i) first[i] = first[i - block] + dim.stride;
      next = first + block * dim.size;
    }
  }
  return all;
}

int64_t Layout::part_at(int64_t offset) const {
  offset -= offset_;
  int64_t part = 0;
  for (size_t d = by_memory_.size() - 1; d > 0; offset %= by_memory_[d--].stride)
    part += offset / by_memory_[d].stride * by_memory_[d].part_stride;
  return part + offset * by_memory_[0].part_stride;
}

}  // namespace halfwatch::detail
