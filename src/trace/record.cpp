#include "trace/record.h"

#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

double headroom_of(const Record::Output& output) {
  const double limit = limits(output.dtype).max;
  return -std::log2(output.reach >= 0 ? output.reach : reach_of(output.stats, limit, output.mask));
}

auto main_outputs(const Record& record) {
  return record.outputs | std::views::take(record.op->is_auxiliary(1) ? 1 : record.outputs.size());
}

void add_to(SiteTable& sites, const Record& record) {
  int64_t calls = 1;
  for (const Record::Output& output : main_outputs(record)) {
    sites.add(text_of(record.scope), record.op_name(), limits(output.dtype).name,
              std::exchange(calls, 0), output.stats, headroom_of(output));
  }
}

void add_to(HistoryTable& history, const Record& record) {
  // A GradScaler takes gradients to the limit on purpose.
  if (record.gradient || record.op->is(kEndsScaledStep)) return;
  for (const Record::Output& output : main_outputs(record))
    history.add(record.training_step, text_of(record.scope), record.op_name(), headroom_of(output));
}

}  // namespace

void fill(Record& record, const Step& step) {
  record.index = step.index;
  record.training_step = step.training_step;
  record.gradient = !step.outputs.empty() && step.outputs[0].lineage.gradient;
  record.op = step.op;
  record.scope = step.scope;
  record.outputs.clear();
  for (const Value& output : step.outputs) {
    if (!output.ticket.stats) continue;
    record.outputs.emplace_back(*output.ticket.stats, output.shape, output.dtype, output.mask,
                                output.reach);
  }
}

Record record_of(const Step& step) {
  Record record;
  fill(record, step);
  return record;
}

OpRecord expand(const Record& record) {
  OpRecord op{record.index, record.op_name(), text_of(record.scope), {}};
  for (const Record::Output& output : record.outputs) {
    op.outputs.push_back({dtype_name(output.dtype),
                          {output.shape.begin(), output.shape.end()},
                          output.stats,
                          {},
                          {}});
  }
  return op;
}

void Ring::add_chunk() { chunks_.emplace_back().reserve(kChunk); }

void Ring::evict(const Record& record) {
  add_to(evicted_, record);
  if (keeps_history_) add_to(history_, record);
}

Record& Ring::push_out_oldest() {
  if (!unnamed_.empty() && settled(unnamed_.back().scope)) {
    for (const Record& record : unnamed_) evict(record);
    unnamed_.clear();
  }
  Record& oldest = chunks_[oldest_ / kChunk][oldest_ % kChunk];
  if (settled(oldest.scope)) {
    evict(oldest);
  } else {
    unnamed_.push_back(oldest);
  }
  oldest_ = (oldest_ + 1) % capacity_;
  ++dropped_;
  return oldest;
}

std::vector<Record> Ring::before(int64_t index, size_t count) const {
  const auto places = std::views::iota(size_t{0}, size());
  const size_t end =
      std::ranges::partition_point(places, [&](size_t i) { return at(i).index < index; }) -
      places.begin();
  std::vector<Record> records;
  for (size_t i = end - std::min(count, end); i < end; ++i) records.push_back(at(i));
  return records;
}

std::vector<OpRecord> Ring::ops() const {
  std::vector<OpRecord> ops;
  ops.reserve(size());
  for (size_t i = 0; i < size(); ++i) ops.push_back(expand(at(i)));
  return ops;
}

SiteTable Ring::sites() const {
  SiteTable sites = evicted_;
  for (const Record& record : unnamed_) add_to(sites, record);
  for (size_t i = 0; i < size(); ++i) add_to(sites, at(i));
  return sites;
}

HistoryData Ring::history() const {
  if (!keeps_history_) return {};
  HistoryTable history = history_;
  for (const Record& record : unnamed_) add_to(history, record);
  for (size_t i = 0; i < size(); ++i) add_to(history, at(i));
  return history.data();
}

}  // namespace halfwatch::detail
