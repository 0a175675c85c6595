#include "scan/pool.h"

#include "scan/cpu.h"

namespace halfwatch::detail {
namespace {

class DelayingDevice final : public Device {
 public:
  DelayingDevice(int batches, int batch_size)
      : Device(batches, batch_size), slots_(batches, std::vector<Tally>(batch_size)) {}

  void launch(const View& view, Stream /*stream*/, int batch, int slot) override {
    slots_.at(batch).at(slot) = scan_cpu(view);
  }
  void seal(int /*batch*/) override {}
  bool arrived(int /*batch*/) override { return false; }
  std::span<const Tally> read(int batch) override { return slots_.at(batch); }

 private:
  std::vector<std::vector<Tally>> slots_;
};

}  // namespace

std::shared_ptr<Device> make_delaying_device(int batches, int batch_size) {
  return std::make_shared<DelayingDevice>(batches, batch_size);
}

int SlotPool::batch_after(size_t sealed) const {
  return (oldest_ + static_cast<int>(sealed)) % device_->batches;
}

uint64_t SlotPool::submit(const View& view, Stream stream) {
  if (filling_ == device_->batch_size) {
    seal();
    while (!sealed_.empty() && device_->arrived(oldest_)) collect();
  }
  if (sealed_.size() == static_cast<size_t>(device_->batches)) collect();
  device_->launch(view, stream, batch_after(sealed_.size()), filling_);
  ++filling_;
  scans_.push_back({view.format, view.count, view.repeat, {}, false});
  return first_ + scans_.size() - 1;
}

void SlotPool::seal() {
  device_->seal(batch_after(sealed_.size()));
  sealed_.push_back(filling_);
  filling_ = 0;
}

void SlotPool::collect() {
  const std::span<const Tally> tallies = device_->read(oldest_);
  for (const Tally& tally : tallies.first(sealed_.front())) {
    Scan& scan = scans_[collected_++ - first_];
    scan.stats = to_stats(tally, scan.format, scan.count, scan.repeat);
  }
  sealed_.pop_front();
  oldest_ = batch_after(1);
}

Stats SlotPool::take(uint64_t number) {
  while (!ready(number)) {
    if (sealed_.empty()) seal();
    collect();
  }
  Scan& scan = scans_.at(number - first_);
  scan.taken = true;
  const Stats stats = scan.stats;
  for (; !scans_.empty() && scans_.front().taken; ++first_) scans_.pop_front();
  return stats;
}

}  // namespace halfwatch::detail
