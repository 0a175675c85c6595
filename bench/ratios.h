#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace bench {

struct Variant {
  std::string name;
  std::function<void()> run;
};

inline double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// Times the variants side by side, in an order that rotates. Reports each one's median ratio to
/// the first as "<name>/<first>", and returns the median seconds of each.
inline std::vector<double> ratios(benchmark::State& state, const std::vector<Variant>& variants) {
  using Clock = std::chrono::steady_clock;
  std::vector<std::vector<double>> seconds(variants.size());
  for (int warm = 0; warm < 3; ++warm) {
    for (const Variant& variant : variants) variant.run();
  }
  for (size_t round = 0; state.KeepRunning(); ++round) {
    for (size_t i = 0; i < variants.size(); ++i) {
      const size_t which =
          (round % 2 == 0 ? round / 2 + i : round / 2 + variants.size() - i) % variants.size();
      const Clock::time_point start = Clock::now();
      variants[which].run();
      seconds[which].push_back(std::chrono::duration<double>(Clock::now() - start).count());
    }
  }
  std::vector<double> medians = {median(seconds[0])};
  state.counters[variants[0].name + "_us"] = medians[0] * 1e6;
  for (size_t i = 1; i < variants.size(); ++i) {
    medians.push_back(median(seconds[i]));
    std::ranges::transform(seconds[i], seconds[0], seconds[i].begin(), std::divides());
    state.counters[variants[i].name + "/" + variants[0].name] = median(seconds[i]);
  }
  return medians;
}

template <class Fn>
std::function<void()> times(int64_t count, const Fn& fn) {
  return [count, fn] {
    for (int64_t i = 0; i < count; ++i) fn();
  };
}

}  // namespace bench
