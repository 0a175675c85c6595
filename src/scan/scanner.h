#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>

#include "scan/pool.h"

namespace halfwatch::detail {

/// Statistics that are here already, or on their way from a pool.
struct Ticket {
  std::optional<Stats> stats;
  SlotPool* pool = nullptr;
  uint64_t number = 0;

  [[nodiscard]] bool ready() const { return pool == nullptr || pool->ready(number); }
  /// Fills `stats`, waiting if need be.
  void redeem() {
    if (SlotPool* from = std::exchange(pool, nullptr)) stats = from->take(number);
  }
};

/// Scans readable tensors on their own device. Not thread-safe; it must outlive its tickets.
class Scanner {
 public:
  /// With `delay`, CPU results are held back in batches of that size.
  explicit Scanner(int delay = 0) : delay_(delay) {}

  /// On a GPU, uses `stream` if given and the current stream otherwise.
  void submit(const at::Tensor& tensor, Ticket& ticket, std::optional<void*> stream = {});
  /// Waits for the result.
  Stats scan(const at::Tensor& tensor, std::optional<void*> stream = {});

 private:
  SlotPool& pool_for(c10::Device device);

  int delay_;
  std::map<int, SlotPool> pools_;  // by CUDA device index, and -1 for the CPU
};

}  // namespace halfwatch::detail
