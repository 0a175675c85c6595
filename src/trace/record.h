#pragma once

// The compact form in which ops are kept, so that a run that nobody reads builds no strings.

#include <halfwatch/report.h>

#include <vector>

#include "core/history.h"
#include "core/sites.h"
#include "trace/step.h"

namespace halfwatch::detail {

struct Record {
  Record() {}  // NOLINT(*-use-equals-default): that would zero the room for an output

  struct Output {
    Output(const Stats& stats, at::IntArrayRef shape, at::ScalarType dtype, bool mask,
           float reach = -1)
        : stats(stats), dtype(dtype), mask(mask), reach(reach) {
      for (const int64_t size : shape) this->shape.push_back(size);
    }

    Stats stats;
    Shape shape;
    at::ScalarType dtype;
    bool mask;
    float reach;
  };

  [[nodiscard]] const std::string& op_name() const { return shown_op(op->name, scope); }

  int64_t index = 0;
  int64_t training_step = 0;
  bool gradient = false;
  const Op* op = nullptr;
  NamePtr scope;
  c10::SmallVector<Output, 1> outputs;
};

/// An operand as the op found it.
struct OperandRecord {
  std::optional<Stats> stats;
  Shape shape;
  at::ScalarType dtype;
  uint32_t position;
  const Op* writer;  // null if no watched op wrote it
  int64_t writer_index;
  bool received;
  bool unwritten;
  std::string weight;  // its name in the model, if it has one
};

void fill(Record& record, const Step& step);
Record record_of(const Step& step);
OpRecord expand(const Record& record);

/// The latest records, and the totals by site of those that have been pushed out.
class Ring {
 public:
  Ring(int64_t max_ops, int64_t max_sites)
      : capacity_(max_ops), evicted_(max_sites), history_(max_sites) {}

  /// The place for the next record, to be overwritten.
  Record& next() {
    if (size_ == capacity_) return push_out_oldest();
    if (size_++ % kChunk == 0) add_chunk();
    return chunks_.back().emplace_back();
  }
  /// There is no history until this is called.
  void keep_history() { keeps_history_ = true; }
  /// Up to `count` of the records before the op with that number, oldest first.
  [[nodiscard]] std::vector<Record> before(int64_t index, size_t count) const;
  [[nodiscard]] std::vector<OpRecord> ops() const;
  [[nodiscard]] SiteTable sites() const;
  [[nodiscard]] HistoryData history() const;
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] int64_t dropped() const { return dropped_; }
  [[nodiscard]] bool may_overflow_sites() const {
    return dropped_ > 0 || size_ > evicted_.capacity();
  }

 private:
  static constexpr size_t kChunk = 64;

  void add_chunk();
  Record& push_out_oldest();
  void evict(const Record& record);

  [[nodiscard]] const Record& at(size_t i) const {
    const size_t place = (oldest_ + i) % size_;
    return chunks_[place / kChunk][place % kChunk];
  }

  size_t capacity_;
  std::vector<std::vector<Record>> chunks_;  // so that growing moves nothing
  size_t size_ = 0;
  size_t oldest_ = 0;
  int64_t dropped_ = 0;
  std::vector<Record> unnamed_;  // pushed out before their scopes were settled
  SiteTable evicted_;
  HistoryTable history_;  // of those that have been pushed out
  bool keeps_history_ = false;
};

}  // namespace halfwatch::detail
