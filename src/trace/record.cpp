#include "trace/record.h"

#include "scan/tensor.h"

namespace halfwatch::detail {
namespace {

void add_to(SiteTable& sites, const Record& record) {
  int64_t calls = 1;
  for (const Record::Output& output : record.outputs) {
    const Limits& format = limits(output.dtype);
    const double reach =
        output.reach >= 0 ? output.reach : reach_of(output.stats, format.max, output.mask);
    sites.add(text_of(record.scope), record.op_name(), format.name, std::exchange(calls, 0),
              output.stats, -std::log2(reach));
    if (record.op->is_auxiliary(1)) break;
  }
}

}  // namespace

void fill(Record& record, const Step& step) {
  record.index = step.index;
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

Record& Ring::push_out_oldest() {
  if (!unnamed_.empty() && settled(unnamed_.back().scope)) {
    for (const Record& record : unnamed_) add_to(evicted_, record);
    unnamed_.clear();
  }
  Record& oldest = chunks_[oldest_ / kChunk][oldest_ % kChunk];
  if (settled(oldest.scope)) {
    add_to(evicted_, oldest);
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

}  // namespace halfwatch::detail
