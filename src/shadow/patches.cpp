#include "shadow/patches.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace halfwatch::detail {

Patches::Page::const_iterator Patches::at_or_after(const Page& page, int64_t place) {
  return std::ranges::lower_bound(page, place, {}, &Patch::place);
}

void Patches::Writer::set(int64_t offset, double held, double truth, uint16_t source) {
  if (std::exchange(number_, offset / kPage) != offset / kPage) page_ = &patches_.pages_[number_];
  Page& page = *page_;
  const Patch patch{static_cast<uint16_t>(offset % kPage), source, static_cast<float>(held), truth};
  const auto at = page.empty() || page.back().place < patch.place ? page.cend()
                                                                  : at_or_after(page, patch.place);
  if (at != page.end() && at->place == patch.place) {
    page[at - page.begin()] = patch;
  } else {
    page.insert(at, patch);
    ++patches_.size_;
  }
}

void Patches::set_all(const Patches& other, std::span<const uint16_t> sources) {
  Writer writer(*this);
  for (const auto& [number, page] : other.pages_) {
    for (const Patch& patch : page)
      writer.set(number * kPage + patch.place, patch.held, patch.truth, sources[patch.source]);
  }
}

bool Patches::correct(std::span<const int64_t> offsets, std::span<double> values) const {
  bool any = false;
  int64_t number = -1;
  const Page* page = nullptr;
  Page::const_iterator next;
  for (size_t i = 0; i < offsets.size(); ++i) {
    if (offsets[i] / kPage != number) {
      number = offsets[i] / kPage;
      const auto found = pages_.find(number);
      page = found == pages_.end() ? nullptr : &found->second;
      if (page != nullptr) next = page->begin();
    }
    if (page == nullptr) continue;
    const int64_t place = offsets[i] % kPage;
    const bool ahead = next != page->begin() && std::prev(next)->place >= place;
    if (ahead || (next != page->end() && next->place < place)) next = at_or_after(*page, place);
    if (next == page->end() || next->place != place) continue;
    const auto held = static_cast<float>(values[i]);
    if (held == next->held || (std::isnan(held) && std::isnan(next->held))) {
      values[i] = next->truth;
      any = true;
    }
    ++next;
  }
  return any;
}

void Patches::erase(int64_t first, int64_t stride, int64_t count) {
  const int64_t last = first + (count - 1) * stride;
  for (auto page = pages_.lower_bound(first / kPage);
       page != pages_.end() && page->first <= last / kPage;) {
    size_ -= static_cast<int64_t>(std::erase_if(page->second, [&](const Patch& patch) {
      const int64_t offset = page->first * kPage + patch.place;
      return offset >= first && offset <= last && (stride == 0 || (offset - first) % stride == 0);
    }));
    page = page->second.empty() ? pages_.erase(page) : std::next(page);
  }
}

int64_t Patches::bytes() const {
  constexpr int64_t kPerPage = 96;  // a node of the map, and what the allocator adds
  return size_ * int64_t{sizeof(Patch)} + std::ssize(pages_) * kPerPage;
}

}  // namespace halfwatch::detail
