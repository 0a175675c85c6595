#pragma once

#include <halfwatch/report.h>

#include <functional>
#include <mutex>
#include <utility>

#include "core/history.h"
#include "core/sites.h"

namespace halfwatch::detail {

/// A value that is worked out once, when it is first read.
template <class T>
class Lazy {
 public:
  Lazy() = default;
  explicit Lazy(std::function<T()> make) : state_(std::make_shared<State>()) {
    state_->make = std::move(make);
  }
  explicit Lazy(T value) : state_(std::make_shared<State>()) { state_->value = std::move(value); }

  [[nodiscard]] const T& get() const {
    static const T empty;
    if (!state_) return empty;
    std::call_once(state_->once, [&] {
      if (state_->make) state_->value = std::exchange(state_->make, nullptr)();
    });
    return state_->value;
  }

 private:
  struct State {
    std::once_flag once;
    std::function<T()> make;
    T value;
  };
  std::shared_ptr<State> state_;
};

struct ReportData {
  std::optional<Finding> first;  // set by seal
  std::vector<Finding> findings;
  std::vector<Finding> notes;
  Lazy<std::vector<OpRecord>> ops;
  Lazy<std::vector<Site>> sites;
  Lazy<HistoryData> history;
  std::vector<Unobserved> unobserved;
  int64_t unsettled = 0;  // of the unobserved, so many are suspects; it is not stored
  std::vector<std::string> warnings;
  /// Those warnings that say that a rule matched nothing. In a sum of runs, they hold only if they
  /// do for each.
  std::vector<std::string> idle_rules;
  Counts counts;
  std::string label;
  std::optional<int> rank;
  std::string target;
  bool allow_unobserved = false;

  static const ReportData& of(const Report& report) { return *report.data_; }
};

Report seal(ReportData data);

/// Whether a value was lost or an op threw. The other findings only warn of that, or of rounding.
inline bool is_of_range(const Finding& finding) {
  return finding.kind != Kind::near_miss && finding.kind != Kind::precision_loss;
}

// These keep their lists short, however often they are called.
void add_unobserved(ReportData& data, Unobserved unobserved);
void add_warning(ReportData& data, std::string warning);

void set_sites(ReportData& data, const SiteTable& sites);

/// Throws Error for a name that is not a kind's.
Kind kind_named(std::string_view name);

}  // namespace halfwatch::detail
