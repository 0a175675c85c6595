// Device memory, and the order in which streams use it.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <vector>

#include "machine.h"

namespace emulated {
namespace {

constexpr uintptr_t kUnmapped = uintptr_t{1} << 55;
constexpr std::align_val_t kAlignment{256};
constexpr int kHost = -1;

struct Use {
  cudaStream_t stream;
  uintptr_t begin;
  uintptr_t end;
  bool writes;
  uint64_t number;  // in the stream's queue

  [[nodiscard]] bool in(const Clock& clock) const {
    const auto found = clock.find(stream);
    return found != clock.end() && found->second >= number;
  }
};

struct Block {
  int device;
  size_t bytes;
  std::vector<Use> uses{};  // those that the host does not know to be over
};

struct Heap {
  std::mutex mutex;
  std::map<char*, Block> blocks;  // by their backing

  void* add(int device, size_t bytes) {
    auto* const memory = static_cast<char*>(::operator new(bytes, kAlignment));
    std::memset(memory, 0xff, bytes);
    const std::scoped_lock lock(mutex);
    blocks.emplace(memory, Block{device, bytes});
    return memory;
  }

  Block* holding(const void* memory, size_t bytes) {
    auto* const begin = static_cast<char*>(const_cast<void*>(memory));
    auto found = blocks.upper_bound(begin);
    if (found == blocks.begin()) return nullptr;
    --found;
    return begin + bytes <= found->first + found->second.bytes ? &found->second : nullptr;
  }
};

Heap& heap() {
  static auto* const instance = new Heap;
  return *instance;
}

}  // namespace

void* backing(const void* on_device) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(on_device) ^ kUnmapped);
}

void* allocate(int device, size_t bytes) { return backing(heap().add(device, bytes)); }

void* allocate_pinned(size_t bytes) { return heap().add(kHost, bytes); }

bool is_pinned(const void* memory) {
  const std::scoped_lock lock(heap().mutex);
  const Block* block = heap().holding(memory, 1);
  return block != nullptr && block->device == kHost;
}

void note_access(const Access& access, int device, cudaStream_t stream, const Clock& before,
                 const Clock& host) {
  if (access.bytes == 0) return;
  const std::scoped_lock lock(heap().mutex);
  Block* block = heap().holding(backing(access.memory), access.bytes);
  ASSERT_TRUE(block != nullptr && block->device == device) << "the device has no such memory";
  const auto begin = reinterpret_cast<uintptr_t>(access.memory);
  const Use use{stream, begin, begin + access.bytes, access.writes, before.at(stream)};
  std::erase_if(block->uses, [&](const Use& old) {
    const bool covered = use.begin <= old.begin && old.end <= use.end && use.writes >= old.writes;
    return old.in(host) || (covered && old.in(before));
  });
  const auto races = [&](const Use& old) {
    return (old.writes || use.writes) && old.begin < use.end && use.begin < old.end &&
           !old.in(before);
  };
  EXPECT_TRUE(std::ranges::none_of(block->uses, races)) << "two streams race for memory";
  block->uses.push_back(use);
}

void deallocate(void* memory, const Clock* before) {
  const std::scoped_lock lock(heap().mutex);
  const auto block = heap().blocks.extract(static_cast<char*>(backing(memory)));
  const auto over = [&](const Use& use) { return before == nullptr || use.in(*before); };
  EXPECT_TRUE(std::ranges::all_of(block.mapped().uses, over))
      << "memory is freed while another stream may use it";
  ::operator delete(block.key(), kAlignment);
}

}  // namespace emulated
