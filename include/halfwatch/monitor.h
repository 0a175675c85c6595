#pragma once

#include <halfwatch/detail/sampler.h>
#include <halfwatch/watch.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

namespace halfwatch {

/// Scans the result of each of a server's requests, watches a sample of them, and adds up what it
/// sees in bounded memory. After a result with NaN or Inf, or of all zeros, it watches the next 100
/// requests. A fault that repeats gives one callback and one capture. All members may be called
/// from any thread.
class HALFWATCH_API Monitor {
 public:
  /// Watches one request in `sample_every`, starting with the first. With `rerun`, run() calls the
  /// function of a bad request once more under a watch, for at most one request in ten.
  explicit Monitor(Options options = {}, int64_t sample_every = 1, bool rerun = false);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  /// Every Request must have ended by now.
  ~Monitor();

  /// Serves one request, and returns the result of its first call. The report is absent if the
  /// request was not sampled and its result is sound. An exception passes through, and is a bad
  /// result if it speaks of NaN or Inf.
  template <class Fn>
  auto run(std::string_view label, Fn&& fn,
           std::source_location where = std::source_location::current()) {
    Request request(*this, label, where);
    const auto again = [&] { return detail::result_of(detail::output_of(fn)); };
    auto output = [&] {
      try {
        return detail::output_of(fn);
      } catch (const std::exception& error) {
        request.conclude(&error, again);
        throw;
      }
    }();
    auto report = request.conclude(detail::result_of(output), again);
    return Watched<decltype(output), std::optional<Report>>{std::move(output), std::move(report)};
  }

  /// One request as a guard, in place of run(). It is never rerun, and must not outlive its
  /// monitor.
  class HALFWATCH_API Request {
   public:
    /// Counts the request, and starts a watch with this label if it is sampled.
    Request(Monitor& monitor, std::string_view label,
            std::source_location where = std::source_location::current());
    Request(const Request&) = delete;
    Request& operator=(const Request&) = delete;
    /// Finishes without throwing.
    ~Request();

    /// The request's watch, or null if it was not sampled.
    [[nodiscard]] Watch* watch() { return watch_ ? &*watch_ : nullptr; }
    /// Ends the request, scans its result and adds it to the monitor's totals. The report is absent
    /// if it was not sampled and the result is sound.
    template <class Output>
    std::optional<Report> finish(const Output& output) {
      return conclude(detail::result_of(output), nullptr);
    }
    /// The same with no result to scan.
    std::optional<Report> finish();

   private:
    friend class Monitor;

    /// How its function ended, if that is known.
    using Ending = std::variant<std::monostate, detail::Result, const std::exception*>;

    void start_watch(OnFinding on_finding);
    detail::Attempt end_attempt(const Ending& ending, std::exception_ptr& reaction);
    detail::Attempt rerun(const std::function<detail::Result()>& again);
    std::optional<Report> conclude(const Ending& ending,
                                   const std::function<detail::Result()>& again);

    Monitor& monitor_;
    std::string label_;
    std::source_location where_;
    std::optional<Watch> watch_;
    std::optional<Report> report_;
    bool finished_ = false;
  };

  /// Switches watching and scanning off or on. Watches that have begun go on.
  void set_enabled(bool enabled);
  /// Changes how many requests there are to each watched one.
  void set_sample_every(int64_t sample_every);

  /// The counts that a dashboard shows.
  [[nodiscard]] Counters counters() const;
  /// How many requests have begun.
  [[nodiscard]] int64_t requests() const;
  /// How many of them were watched, and have finished.
  [[nodiscard]] int64_t watched() const;
  /// The findings and sites of all watched requests so far, in the order they finished, and the bad
  /// results that no finding explains. It is not ok while there is one.
  [[nodiscard]] Report report() const;

 private:
  detail::Sampler sampler_;
  Options options_;
};

}  // namespace halfwatch
