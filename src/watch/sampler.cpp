#include <fmt/format.h>
#include <halfwatch/detail/host.h>
#include <halfwatch/detail/sampler.h>

#include <atomic>
#include <map>
#include <mutex>
#include <regex>
#include <set>

#include "core/fork_safe.h"
#include "core/summary.h"
#include "core/totals.h"
#include "naming/host.h"
#include "render/wording.h"
#include "scan/tensor.h"
#include "torch_private/no_hook.h"
#include "watch/session.h"

namespace halfwatch::detail {
namespace {

using Symptoms = std::vector<uint32_t>;

constexpr int64_t kWatchedAfterBadResult = 100;
constexpr int64_t kRequestsPerRerun = 10;
constexpr size_t kMostDoubts = 32;

std::mutex& sampler_mutex() { return fork_safe_mutex<Sampler>(); }

/// The part is told by its place in the result, its dtype and its rank, which requests of one kind
/// share whatever their sizes.
void add_symptom(Symptoms& symptoms, const Stats& stats, size_t place, at::ScalarType dtype,
                 int64_t rank) {
  const uint32_t flags =
      (stats.nan > 0 ? kHoldsNan : 0U) | (stats.pos_inf > 0 ? kHoldsPlusInf : 0U) |
      (stats.neg_inf > 0 ? kHoldsMinusInf : 0U) |
      (non_finite(stats) == stats.numel ? kNothingFinite : 0U) | (all_zero(stats) ? kAllZero : 0U);
  if (stats.numel == 0 || flags == 0) return;
  const size_t part = (std::min<size_t>(place, 1023) * 16 + std::min<int64_t>(rank, 15)) * 64 +
                      static_cast<size_t>(dtype);
  const uint32_t symptom = static_cast<uint32_t>(part) << kSymptomBits | flags;
  if (std::ranges::count(symptoms, symptom) == 0) symptoms.push_back(symptom);
}

/// A row of such tensors has one place in a result, since a generator gives one for each token.
bool are_alike(const at::Tensor& a, const at::Tensor& b) {
  return !a.is_nested() && !b.is_nested() && a.scalar_type() == b.scalar_type() &&
         a.dim() == b.dim() && (a.dim() == 0 || a.size(-1) == b.size(-1));
}

/// Exceptions are told apart by their first letters, since the rest may quote values.
Symptoms symptoms_in(std::string_view message) {
  constexpr size_t kLongest = 500;
  constexpr size_t kTelling = 24;
  constexpr uint32_t kKinds = 4096;
  static const std::regex words(R"(\b(nans?|infs?|infinity|non-?finite)\b)", std::regex::icase);
  message = message.substr(0, kLongest);
  if (!std::regex_search(message.begin(), message.end(), words)) return {};
  const size_t kind = std::hash<std::string_view>()(message.substr(0, kTelling)) % kKinds;
  return {static_cast<uint32_t>(kind) << kSymptomBits | kThrewOverIt};
}

Stats scan_result(const at::Tensor& tensor) {
  const NoHookGuard no_hook;
  Stats all;
  for (const at::Tensor& part : plain_parts(tensor)) {
    if (is_exact(part) || has_no_values(part)) continue;
    const auto scan = [&] { accumulate(all, stats(part)); };
    part.is_cpu() || host() == nullptr ? scan() : host()->unlocked(scan);
  }
  return all;
}

bool has_fault(const std::optional<Report>& report) {
  return report && std::ranges::any_of(report->findings(), is_of_range);
}

void add_doubt(ReportData& data, Doubt doubt, const Symptoms& symptoms, std::string_view label,
               int64_t count) {
  uint32_t flags = 0;
  for (const uint32_t symptom : symptoms) flags |= symptom;
  (doubt == Doubt::not_reproduced ? data.counts.not_reproduced : data.counts.unexplained) += count;
  add_unobserved(data, bad_result(label, flags, doubt, count));
}

}  // namespace

double worst_in(const Tensors& tensors) {
  Stats all;
  for (const at::Tensor& tensor : tensors) {
    try {
      accumulate(all, scan_result(tensor));
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a watched step says so
    }
  }
  return all.nan > 0 ? NAN : all.pos_inf > 0 ? HUGE_VAL : all.neg_inf > 0 ? -HUGE_VAL : 0;
}

struct Sampler::State {
  /// Bad results that no finding explains.
  struct Doubted {
    std::string label;  // of the first
    int64_t count = 0;
  };

  State(const Options& options, bool rerun)
      : label(options.label),
        rank(options.rank),
        rerun(rerun),
        announced(options.max_sites),
        captured(std::make_shared<SeenSites>(options.max_sites)),
        totals(options.max_findings, options.max_sites) {
    unreadable.allow_unobserved = options.allow_unobserved;
  }

  /// Under the lock.
  [[nodiscard]] Symptoms not_meant(Symptoms symptoms) const {
    std::erase_if(symptoms, [&](uint32_t symptom) { return meant.contains(symptom); });
    return symptoms;
  }

  /// Leaves the attempt the symptoms that are not meant. The first `unproved` are never.
  void learn_from(Attempt& attempt, int unproved = 0) {
    if (attempt.symptoms.empty()) return;
    const std::optional<Report>& report = attempt.report;
    const bool proved = report && !has_fault(report) && report->unobserved().empty() &&
                        report->counts().observed > 0;
    const std::scoped_lock lock(sampler_mutex());
    if (proved) meant.insert(attempt.symptoms.begin() + unproved, attempt.symptoms.end());
    attempt.symptoms = not_meant(std::move(attempt.symptoms));
  }

  const std::string label;
  const std::optional<int> rank;
  const bool rerun;
  std::atomic<bool> enabled{true};
  std::atomic<int64_t> sample_every{1};
  std::atomic<int64_t> requests{0};
  std::atomic<int64_t> to_watch{0};
  std::optional<int64_t> last_step_due;
  std::atomic<bool> met_no_values{false};
  SeenSites announced;
  std::shared_ptr<SeenSites> captured;

  // Under the lock.
  Counters counters;
  int64_t seen = 0;        // requests that are in the totals
  int64_t next_rerun = 0;  // in requests
  std::set<uint32_t> meant;
  std::map<std::pair<Doubt, Symptoms>, Doubted> doubts;
  ReportData unreadable;
  Totals totals;
};

Sampler::Sampler(const Options& options, int64_t sample_every, bool rerun) {
  {
    const Watch trial(options);
  }  // refuses bad options now, not in the first request
  state_ = std::make_unique<State>(options, rerun);
  set_sample_every(sample_every);
}

Sampler::~Sampler() = default;

void Sampler::set_enabled(bool enabled) { state_->enabled = enabled; }

void Sampler::set_sample_every(int64_t sample_every) {
  if (sample_every < 1)
    throw Error(fmt::format("sample_every must be at least 1, not {}", sample_every));
  state_->sample_every = sample_every;
}

bool Sampler::admit(std::optional<int64_t> step) {
  State& state = *state_;
  const int64_t number = state.requests.fetch_add(1, std::memory_order_relaxed);
  if (!state.enabled) return false;
  const int64_t every = state.sample_every;
  const std::optional<int64_t>& last = state.last_step_due;  // a step may be tried again
  const bool due =
      step ? !last || step == last || *step / every != *last / every : number % every == 0;
  if (step && due) state.last_step_due = step;
  return (state.to_watch > 0 && state.to_watch.fetch_sub(1) > 0) || due;
}

void Sampler::watch_next(int64_t requests) {
  if (state_->to_watch < requests) state_->to_watch = requests;
}

void Sampler::adopt(Watch& watch) const { Access::session(watch)->share(state_->captured); }

bool Sampler::is_news(const Finding& finding) { return state_->announced.add(finding); }

Attempt Sampler::look_at(const Result& result, std::optional<Report> report) {
  State& state = *state_;
  Attempt attempt{std::move(report)};
  if (!state.enabled) return attempt;
  attempt.ending = Attempt::Ending::returned;
  // One number is often 0, as a score or a loss.
  Stats numbers = result.numbers;
  if (numbers.numel == 1) numbers.zeros = 0;
  add_symptom(attempt.symptoms, numbers, 0, at::ScalarType::Undefined, 0);
  bool any_values = numbers.numel > 0;
  size_t place = 0;
  const at::Tensor* before = nullptr;
  for (const at::Tensor& tensor : result.tensors) {
    if (is_exact(tensor)) continue;
    any_values = true;
    try {
      if (before != nullptr && !are_alike(*before, tensor)) ++place;
      before = &tensor;
      add_symptom(attempt.symptoms, scan_result(tensor), place, tensor.scalar_type(), tensor.dim());
    } catch (const std::exception& error) {
      const std::scoped_lock lock(sampler_mutex());
      add_unobserved(state.unreadable, {"result", std::string(first_line(error.what())), 1});
    }
  }
  if (!any_values && !attempt.report) state.met_no_values = true;
  // The watch has not seen what the program did with its numbers, and nobody means a NaN as a
  // limit.
  state.learn_from(attempt, /*unproved=*/numbers.nan > 0 ? 1 : 0);
  return attempt;
}

Attempt Sampler::look_at_exception(std::string_view message, std::optional<Report> report) {
  Attempt attempt{std::move(report), Attempt::Ending::threw};
  if (state_->enabled) attempt.symptoms = symptoms_in(message);
  state_->learn_from(attempt);
  return attempt;
}

bool Sampler::grant_rerun(const Attempt& first) {
  State& state = *state_;
  if (!state.rerun || first.symptoms.empty()) return false;
  // A value that no watched op made may not be there the second time.
  const auto names_an_op = [](const Finding& finding) {
    return is_of_range(finding) && finding.kind != Kind::bad_input;
  };
  if (first.report && std::ranges::any_of(first.report->findings(), names_an_op)) return false;
  const std::scoped_lock lock(sampler_mutex());
  if (state.requests < state.next_rerun) return false;
  state.next_rerun = state.requests + kRequestsPerRerun;
  return true;
}

std::optional<Report> Sampler::close(std::string_view label, const Attempt& first,
                                     const std::optional<Attempt>& second) {
  if (!first.report && first.symptoms.empty()) return std::nullopt;
  State& state = *state_;
  const bool second_tells =
      second && (!first.report || (!has_fault(first.report) && has_fault(second->report)));
  std::optional<Report> report = second_tells ? second->report : first.report;
  if (report) {  // worked out here, outside the lock
    static_cast<void>(report->sites());
    static_cast<void>(ReportData::of(*report).history.get());
  }

  std::unique_lock lock(sampler_mutex());
  state.counters.watched += first.report ? 1 : 0;
  // One that ran no op, as from a cache, has shown as little as one that was not sampled.
  if (report && (report->counts().ops > 0 || report->first() || !report->unobserved().empty())) {
    ++state.seen;
    state.totals.add(*report);
    state.counters.findings += std::ssize(report->findings());
  }
  const Symptoms symptoms = state.not_meant(first.symptoms);
  if (symptoms.empty()) return report;
  ++state.counters.bad_results;
  watch_next(kWatchedAfterBadResult);
  const bool right =
      second && second->ending == Attempt::Ending::returned && second->symptoms.empty();
  if (has_fault(report) && !right) return report;

  const Doubt doubt = right                                                ? Doubt::not_reproduced
                      : second && second->ending == Attempt::Ending::threw ? Doubt::rerun_threw
                      : report                                             ? Doubt::partly_watched
                                                                           : Doubt::not_watched;
  state.counters.not_reproduced += right ? 1 : 0;
  const bool room = state.doubts.size() < kMostDoubts || state.doubts.contains({doubt, symptoms});
  ++state.doubts
        .try_emplace({doubt, room ? symptoms : Symptoms()}, State::Doubted{std::string(label)})
        .first->second.count;
  lock.unlock();
  ReportData data = report ? ReportData::of(*report) : ReportData();
  data.label = label;
  if (!report) data.rank = state.rank;
  add_doubt(data, doubt, symptoms, "", 1);
  return seal(std::move(data));
}

Counters Sampler::counters() const {
  const std::scoped_lock lock(sampler_mutex());
  Counters counters = state_->counters;
  counters.requests = state_->requests;
  return counters;
}

Report Sampler::report() const {
  const State& state = *state_;
  const std::scoped_lock lock(sampler_mutex());
  ReportData data = state.totals.data();
  data.label = state.label;
  data.counts.unsampled = state.requests - state.seen;
  for (const auto& [key, doubted] : state.doubts) {
    const auto& [doubt, symptoms] = key;
    if (doubt == Doubt::not_reproduced || symptoms.empty() || !state.not_meant(symptoms).empty())
      add_doubt(data, doubt, symptoms, doubted.label, doubted.count);
  }
  for (const Unobserved& unobserved : state.unreadable.unobserved) {
    add_unobserved(data, unobserved);
    data.allow_unobserved &= state.unreadable.allow_unobserved;
  }
  if (state.met_no_values) {
    add_warning(data,
                "results in which no floating-point values are found, such as tokens or text, show "
                "no fault unless their request is watched");
  }
  return seal(std::move(data));
}

}  // namespace halfwatch::detail
