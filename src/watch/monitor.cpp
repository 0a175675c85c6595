#include <halfwatch/monitor.h>

namespace halfwatch {

Monitor::Monitor(Options options, int64_t sample_every, bool rerun)
    : sampler_(options, sample_every, rerun), options_(std::move(options)) {
  if (!options_.callback) return;
  options_.callback = [this, tell = std::move(options_.callback)](const Finding& finding) {
    if (sampler_.is_news(finding)) tell(finding);
  };
}

Monitor::~Monitor() = default;

void Monitor::set_enabled(bool enabled) { sampler_.set_enabled(enabled); }

void Monitor::set_sample_every(int64_t sample_every) { sampler_.set_sample_every(sample_every); }

Counters Monitor::counters() const { return sampler_.counters(); }

int64_t Monitor::requests() const { return counters().requests; }

int64_t Monitor::watched() const { return counters().watched; }

Report Monitor::report() const { return sampler_.report(); }

Monitor::Request::Request(Monitor& monitor, std::string_view label, std::source_location where)
    : monitor_(monitor), label_(label), where_(where) {
  if (monitor.sampler_.admit()) start_watch(monitor.options_.on_finding);
}

Monitor::Request::~Request() {
  try {
    if (!finished_) finish();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the finding is in the monitor's report
  }
}

std::optional<Report> Monitor::Request::finish() { return conclude(std::nullopt, nullptr); }

void Monitor::Request::start_watch(OnFinding on_finding) {
  Options options = monitor_.options_;
  options.label = label_;
  options.on_finding = on_finding;
  monitor_.sampler_.adopt(watch_.emplace(std::move(options), where_));
}

detail::Attempt Monitor::Request::end_attempt(const std::optional<detail::Result>& result,
                                              std::exception_ptr& reaction) {
  std::optional<Report> report;
  if (watch_) {
    if (result) detail::mark_results(*watch_, *result);
    try {
      watch_->finish();
    } catch (...) {
      reaction = std::current_exception();
    }
    report = watch_->finish();
  }
  if (!result) return {.report = std::move(report), .threw = std::uncaught_exceptions() > 0};
  return monitor_.sampler_.look_at(*result, std::move(report));
}

std::optional<Report> Monitor::Request::conclude(const std::optional<detail::Result>& result,
                                                 const std::function<detail::Result()>& again) {
  if (std::exchange(finished_, true)) return report_;
  std::exception_ptr reaction;
  const detail::Attempt first = end_attempt(result, reaction);
  std::optional<detail::Attempt> second;
  if (again && !reaction && monitor_.sampler_.grant_rerun(first)) {
    // The caller gets the first result, whatever happens here.
    std::optional<detail::Result> repeated;
    std::exception_ptr ignored;
    start_watch(OnFinding::record);
    try {
      repeated = again();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the report says so
    }
    second = end_attempt(repeated, ignored);
    second->threw = !repeated;
  }
  report_ = monitor_.sampler_.close(label_, first, second);
  if (reaction) std::rethrow_exception(reaction);
  return report_;
}

}  // namespace halfwatch
