#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

namespace halfwatch::detail {

/// The true values of some elements of one storage, by offset. A patch is trusted only while the
/// element still holds what it held when the patch was made.
class Patches {
  static constexpr int64_t kPage = 1024;

  struct Patch {
    uint16_t place;  // in its page
    uint16_t source;
    float held;
    double truth;
  };
  using Page = std::vector<Patch>;

 public:
  static constexpr int64_t kBytes = sizeof(Patch);

  /// Fastest when the offsets come in order. Nothing may be erased while it is in use.
  class Writer {
   public:
    explicit Writer(Patches& patches) : patches_(patches) {}
    void set(int64_t offset, double held, double truth, uint16_t source = 0);

   private:
    Patches& patches_;
    int64_t number_ = -1;
    Page* page_ = nullptr;
  };

  /// A source is the caller's number for where a patch came from. `sources` renumbers the other's.
  void set_all(const Patches& other, std::span<const uint16_t> sources);

  /// Puts the true values in place of `values`, which the elements at `offsets` hold now.
  /// Returns whether there were any.
  bool correct(std::span<const int64_t> offsets, std::span<double> values) const;

  /// Calls `fn(i, source)` for each patched element among `first + i * stride`, for i below
  /// `count`.
  template <class Fn>
  void for_each(int64_t first, int64_t stride, int64_t count, const Fn& fn) const {
    const int64_t last = first + (count - 1) * stride;
    for (auto page = pages_.lower_bound(first / kPage);
         page != pages_.end() && page->first <= last / kPage; ++page) {
      for (auto patch = at_or_after(page->second, first - page->first * kPage);
           patch != page->second.end(); ++patch) {
        const int64_t offset = page->first * kPage + patch->place;
        if (offset > last) break;
        if (stride == 1) fn(offset - first, patch->source);
        if (stride > 1 && (offset - first) % stride == 0)
          fn((offset - first) / stride, patch->source);
        for (int64_t i = 0; stride == 0 && i < count; ++i) fn(i, patch->source);
      }
    }
  }
  void erase(int64_t first, int64_t stride, int64_t count);

  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] int64_t size() const { return size_; }
  [[nodiscard]] int64_t bytes() const;

 private:
  static Page::const_iterator at_or_after(const Page& page, int64_t place);

  std::map<int64_t, Page> pages_;
  int64_t size_ = 0;
};

}  // namespace halfwatch::detail
