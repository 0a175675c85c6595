#pragma once

#include <halfwatch/watch.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

namespace halfwatch {

/// Watches a server's requests and adds up their statistics, in bounded memory. All members may be
/// called from any thread.
class HALFWATCH_API Monitor {
 public:
  /// Watches one request in `sample_every`, starting with the first.
  explicit Monitor(Options options = {}, int64_t sample_every = 1);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  /// Every Request must have ended by now.
  ~Monitor();

  /// Serves one request. The report is absent if the request was not sampled.
  template <class Fn>
  auto run(std::string_view label, Fn&& fn,
           std::source_location where = std::source_location::current()) {
    Request request(*this, label, where);
    Watch* watch = request.watch();
    auto output = watch ? detail::output_under(*watch, fn) : detail::output_of(fn);
    return Watched<decltype(output), std::optional<Report>>{std::move(output), request.finish()};
  }

  /// One request as a guard, in place of run(). It must not outlive its monitor.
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
    /// Ends the request and adds it to the monitor's totals. Absent if it was not sampled.
    std::optional<Report> finish();

   private:
    Monitor& monitor_;
    std::optional<Watch> watch_;
    bool counted_ = false;
  };

  /// Switches sampling off or on. Requests that have begun are not affected.
  void set_enabled(bool enabled);
  /// Changes how many requests there are to each watched one.
  void set_sample_every(int64_t sample_every);

  /// How many requests have begun.
  [[nodiscard]] int64_t requests() const;
  /// How many of them were watched, and have finished.
  [[nodiscard]] int64_t watched() const;
  /// The findings and sites of all watched requests so far, in the order they finished.
  [[nodiscard]] Report report() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace halfwatch
