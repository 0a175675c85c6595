#include <halfwatch/monitor.h>

#include "core/cause.h"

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
    finish();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the finding is in the monitor's report
  }
}

std::optional<Report> Monitor::Request::finish() { return conclude({}, nullptr); }

void Monitor::Request::start_watch(OnFinding on_finding) {
  Options options = monitor_.options_;
  options.label = label_;
  options.on_finding = on_finding;
  monitor_.sampler_.adopt(watch_.emplace(std::move(options), where_));
}

detail::Attempt Monitor::Request::end_attempt(const Ending& ending, std::exception_ptr& reaction) {
  const auto* const result = std::get_if<detail::Result>(&ending);
  const auto* const error = std::get_if<const std::exception*>(&ending);
  std::optional<Report> report;
  if (watch_) {
    if (result != nullptr) detail::mark_results(*watch_, *result);
    try {
      watch_->finish();
    } catch (...) {
      if (error == nullptr) reaction = std::current_exception();  // the program's own goes first
    }
    report = watch_->finish();
  }
  if (result != nullptr) return monitor_.sampler_.look_at(*result, std::move(report));
  if (error == nullptr || dynamic_cast<const FindingError*>(*error) != nullptr)
    return {std::move(report)};
  return monitor_.sampler_.look_at_exception(detail::cause_of(**error), std::move(report));
}

/// The caller gets the first result, whatever happens here.
detail::Attempt Monitor::Request::rerun(const std::function<detail::Result()>& again) {
  std::exception_ptr ignored;
  start_watch(OnFinding::record);
  try {
    return end_attempt(again(), ignored);
  } catch (const std::exception& error) {
    return end_attempt(&error, ignored);
  }
}

std::optional<Report> Monitor::Request::conclude(const Ending& ending,
                                                 const std::function<detail::Result()>& again) {
  if (std::exchange(finished_, true)) return report_;
  std::exception_ptr reaction;
  const detail::Attempt first = end_attempt(ending, reaction);
  std::optional<detail::Attempt> second;
  if (again && !reaction && monitor_.sampler_.grant_rerun(first)) second = rerun(again);
  report_ = monitor_.sampler_.close(label_, first, second);
  if (reaction) std::rethrow_exception(reaction);
  return report_;
}

}  // namespace halfwatch
