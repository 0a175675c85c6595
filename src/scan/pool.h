#pragma once

#include <halfwatch/stats.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/tally.h"
#include "scan/view.h"

namespace halfwatch::detail {

/// A device's queue of work.
struct Stream {
  void* handle = nullptr;
  bool borrowed = false;  // it is not LibTorch's, so it may be destroyed once the call has returned
};

/// Hardware that scans in the background, into `batches` x `batch_size` slots. A batch is filled by
/// launch, sealed, and read once; after that it is empty again. Failures throw Error.
class Device {
 public:
  Device(int batches, int batch_size) : batches(batches), batch_size(batch_size) {}
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  /// The batch arrives after all that is on the stream now, even if the view is empty.
  virtual void launch(const View& view, Stream stream, int batch, int slot) = 0;
  /// Starts bringing the batch's results to the host.
  virtual void seal(int batch) = 0;
  virtual bool arrived(int batch) = 0;
  /// Waits for the batch. One that arrived before the device failed can still be read.
  virtual std::span<const Tally> read(int batch) = 0;

  /// The stream that brings the results, on which the program queues nothing.
  virtual void* own_stream() { return nullptr; }
  /// Has that stream wait for all that is on `stream` now.
  virtual void join(void* /*stream*/) {}

  const int batches;
  const int batch_size;
};

/// Hands out a device's slots in order, and takes their results back in batches.
class SlotPool {
 public:
  explicit SlotPool(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  /// Returns a number for ready and take. If all slots are in use, waits for the oldest batch.
  uint64_t submit(const View& view, Stream stream);
  /// Never waits, and asks the device only when a batch is sealed.
  [[nodiscard]] bool ready(uint64_t number) const { return number < collected_; }
  /// Waits if need be. Each number is taken once, in any order.
  Stats take(uint64_t number);

  [[nodiscard]] Device& device() const { return *device_; }

 private:
  struct Scan {
    Format format;
    int64_t count;
    int64_t repeat;
    Stats stats;
    bool taken;
  };

  void seal();
  void collect();
  [[nodiscard]] int batch_after(size_t sealed) const;

  std::shared_ptr<Device> device_;
  std::deque<Scan> scans_;  // from number first_
  std::deque<int> sealed_;  // the sizes of the batches in flight, from oldest_
  uint64_t first_ = 0;
  uint64_t collected_ = 0;
  int oldest_ = 0;
  int filling_ = 0;
};

/// A device that scans host memory at once but holds the results back as long as the pool lets it.
std::shared_ptr<Device> make_delaying_device(int batches, int batch_size);

}  // namespace halfwatch::detail
