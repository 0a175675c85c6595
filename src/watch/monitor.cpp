#include <fmt/format.h>
#include <halfwatch/monitor.h>

#include <atomic>
#include <mutex>

#include "core/fork_safe.h"
#include "core/totals.h"

namespace halfwatch {

struct Monitor::State {
  explicit State(Options chosen)
      : options(std::move(chosen)), totals(options.max_findings, options.max_sites) {}

  const Options options;
  std::atomic<bool> enabled{true};
  std::atomic<int64_t> sample_every{1};
  std::atomic<int64_t> requests{0};
  std::atomic<int64_t> watched{0};
  detail::Totals totals;
};

Monitor::Monitor(Options options, int64_t sample_every) {
  {
    const Watch trial(options);
  }  // refuses bad options now, not in the first request
  state_ = std::make_unique<State>(std::move(options));
  set_sample_every(sample_every);
}

Monitor::~Monitor() = default;

void Monitor::set_enabled(bool enabled) { state_->enabled = enabled; }

void Monitor::set_sample_every(int64_t sample_every) {
  if (sample_every < 1)
    throw Error(fmt::format("sample_every must be at least 1, not {}", sample_every));
  state_->sample_every = sample_every;
}

int64_t Monitor::requests() const { return state_->requests; }

int64_t Monitor::watched() const { return state_->watched; }

Report Monitor::report() const {
  const std::scoped_lock lock(detail::fork_safe_mutex<Monitor>());
  detail::ReportData data = state_->totals.data();
  data.label = state_->options.label;
  return detail::seal(std::move(data));
}

Monitor::Request::Request(Monitor& monitor, std::string_view label, std::source_location where)
    : monitor_(monitor) {
  State& state = *monitor.state_;
  const int64_t number = state.requests.fetch_add(1, std::memory_order_relaxed);
  if (!state.enabled || number % state.sample_every != 0) return;
  Options options = state.options;
  options.label = label;
  watch_.emplace(std::move(options), where);
}

Monitor::Request::~Request() {
  try {
    if (!counted_) finish();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the finding is in the monitor's report
  }
}

std::optional<Report> Monitor::Request::finish() {
  if (!watch_) return std::nullopt;
  std::exception_ptr reaction;
  try {
    watch_->finish();
  } catch (...) {
    reaction = std::current_exception();
  }
  Report report = watch_->finish();
  if (!std::exchange(counted_, true)) {
    State& state = *monitor_.state_;
    static_cast<void>(report.sites());  // worked out here, outside the lock
    const std::scoped_lock lock(detail::fork_safe_mutex<Monitor>());
    state.totals.add(report);
    ++state.watched;
  }
  if (reaction) std::rethrow_exception(reaction);
  return report;
}

}  // namespace halfwatch
