#pragma once

#include <halfwatch/options.h>

#include <deque>
#include <limits>

#include "core/data.h"
#include "naming/filters.h"
#include "verdict/origins.h"
#include "watch/seen_sites.h"

namespace halfwatch::detail {

/// Orders findings. One in the result has no op's number, and comes after them all.
inline int64_t place_in_run(int64_t index) {
  return index != 0 ? index : std::numeric_limits<int64_t>::max();
}

/// Everything that goes into one watch's report, filtered and bounded by its options.
class ReportBuilder final : public Verdicts {
 public:
  /// Throws Error for a bad rule. `options` must outlive the builder.
  explicit ReportBuilder(const Options& options);

  [[nodiscard]] bool filters() const { return !include_.empty() || !exclude_.empty(); }
  /// False while the answer depends on a scope that is not settled.
  bool excludes(const Op& op, const NamePtr& scope);

  void record(const Step& step);
  /// Not for a watch that filters.
  Record& record(int64_t index, const Op& op, NamePtr scope, at::IntArrayRef shape,
                 at::ScalarType dtype, const Stats& stats);
  void keep_history() { ring_.keep_history(); }

  void add(const OriginPtr& origin) override { waiting_.push_back(origin); }
  std::shared_ptr<const Snapshot> snapshot(const Step& step) override;
  /// Enters the records and verdicts that were waiting for their scopes.
  void catch_up() {
    if (!waiting_.empty() || !unfiltered_.empty()) enter_settled();
  }
  [[nodiscard]] const Origin* first_finding() const;
  /// Takes back the findings that turn out to be consequences of another.
  void retract(const std::function<bool(const Origin&)>& which);

  void unobserved(std::string_view op, std::string_view reason);
  void warn(std::string warning);

  /// The findings that the user has not been told of yet.
  std::vector<Finding> take_news() { return std::exchange(news_, {}); }
  [[nodiscard]] bool has_news() const { return !news_.empty(); }

  /// Leaves the builder empty.
  Report close();

  ReportData data;                      // the counts, rank and target are the caller's to set
  std::shared_ptr<SeenSites> captured;  // by this watch or another; may be null

 private:
  struct Entry {
    OriginPtr origin;
    std::vector<Record> before{};
    int64_t count = 1;
    std::string capture{};
    bool allowed = false;
    bool gated = false;  // only min_headroom_bits makes it a finding
  };
  using Entries = std::vector<Entry>;  // by op index

  void count_dtype(const Record& record);
  void check_dtype();
  /// Whether the options keep a fault of that origin out of the findings.
  bool hides(const Origin& origin);
  /// Whether it is a forward op that has a finding, which a checkpoint has run again.
  [[nodiscard]] bool is_recomputed(const Origin& origin) const;
  void enter_settled();
  void enter(const OriginPtr& origin);
  /// Returns the entry if it is new to the list. A full list drops its latest.
  Entry* insert(Entries& list, Entry entry, int64_t& dropped);
  void capture(Entry& entry);
  [[nodiscard]] Finding finding_of(const Entry& entry) const;

  const Options& options_;
  Rules include_;
  Rules exclude_;
  Rules allow_;
  Ring ring_;
  std::deque<Record> unfiltered_;
  std::deque<OriginPtr> waiting_;
  Entries findings_;
  Entries notes_;
  std::vector<Finding> news_;
  SeenSites announced_;
  struct {
    int64_t computed = 0;
    int64_t copied = 0;
    int64_t other = 0;  // computed in another dtype
  } in_required_dtype_;
};

}  // namespace halfwatch::detail
