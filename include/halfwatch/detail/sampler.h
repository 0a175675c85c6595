#pragma once

// What a monitor decides and remembers. C++'s and Python's differ only in how they run a request,
// and the trainers' callbacks use it for steps.

#include <halfwatch/watch.h>

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

namespace halfwatch {

/// What a monitor has counted. No count ever falls.
struct Counters {
  int64_t requests = 0;        ///< Requests that have begun.
  int64_t watched = 0;         ///< Those that ran under a watch and have finished, reruns aside.
  int64_t findings = 0;        ///< Findings in the reports of requests, repeats included.
  int64_t bad_results = 0;     ///< Results with NaN or Inf, or all zero, not known to be meant.
  int64_t not_reproduced = 0;  ///< Bad results that were right when the request ran again.
};

namespace detail {

/// One run of a request.
struct Attempt {
  enum class Ending : uint8_t { not_scanned, returned, threw };

  std::optional<Report> report{};  // absent if it was not watched
  Ending ending = Ending::not_scanned;
  std::vector<uint32_t> symptoms{};  // of its result or its exception
};

/// NaN if any holds one, else an infinity that any holds, else 0. Passes over what it cannot read.
HALFWATCH_API double worst_in(const Tensors& tensors);

/// All members may be called from any thread.
class HALFWATCH_API Sampler {
 public:
  Sampler(const Options& options, int64_t sample_every, bool rerun);
  Sampler(const Sampler&) = delete;
  Sampler& operator=(const Sampler&) = delete;
  ~Sampler();

  /// Counts a request, and says whether to watch it. Steps are sampled by their numbers, which may
  /// skip, and come from one thread.
  bool admit(std::optional<int64_t> step = {});
  /// Has at least so many of the next requests watched.
  void watch_next(int64_t requests);
  /// Keeps the watch from capturing a site that another has captured.
  void adopt(Watch& watch) const;
  /// True once for each site.
  bool is_news(const Finding& finding);

  /// Scans a result. `report` is that of the watch that it ran under, if any.
  Attempt look_at(const Result& result, std::optional<Report> report);
  /// An exception that speaks of NaN or Inf, as a sampler's does, stands for a bad result.
  Attempt look_at_exception(std::string_view message, std::optional<Report> report);
  /// Whether the request is to run again. That takes up the allowance.
  bool grant_rerun(const Attempt& first);
  /// Adds a request to the totals, and returns its report if it has one.
  std::optional<Report> close(std::string_view label, const Attempt& first,
                              const std::optional<Attempt>& second = {});

  void set_enabled(bool enabled);
  void set_sample_every(int64_t sample_every);
  [[nodiscard]] Counters counters() const;
  [[nodiscard]] Report report() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace detail
}  // namespace halfwatch
