#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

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
  explicit Scanner(int delay = 0);

  /// Whether submit() leaves the tensor's statistics for later.
  [[nodiscard]] bool is_late(const at::Tensor& tensor) const {
    return delayed_ || !tensor.is_cpu();
  }

  [[nodiscard]] bool delays() const { return delayed_.has_value(); }

  // On a GPU, these use `stream` if given and the current stream otherwise.
  void submit(const at::Tensor& tensor, Ticket& ticket, std::optional<void*> stream = {});
  /// Waits for the result, but not for the scans that were submitted.
  Stats scan(const at::Tensor& tensor, std::optional<void*> stream = {});
  /// Absent if the device cannot be read any more.
  std::optional<Stats> try_scan(const at::Tensor& tensor);
  /// A ticket that is ready once the GPU has done all that is on the stream now.
  void fence(c10::Device gpu, Ticket& ticket, std::optional<void*> stream = {});

  /// Calls `fn` with a private stream as each GPU's current one, to read what ready tickets and
  /// order_reads_after() vouch for. The program's streams may be far behind, or gone.
  void reading(c10::function_ref<void()> fn) { reading(gpus_.begin(), fn); }
  /// Later reading() sees all that is on the stream now.
  void order_reads_after(c10::Device gpu, std::optional<void*> stream = {});

 private:
  struct Gpu {
    SlotPool late;
    SlotPool at_once;  // its own stream is the one for reading()
  };
  using Gpus = std::map<c10::DeviceIndex, Gpu>;

  Gpu& pools_of(c10::Device gpu);
  void reading(Gpus::iterator next, c10::function_ref<void()> fn);

  std::optional<SlotPool> delayed_;
  Gpus gpus_;
};

}  // namespace halfwatch::detail
