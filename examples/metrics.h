#pragma once

#include <halfwatch/monitor.h>
#include <prometheus/collectable.h>
#include <prometheus/metric_family.h>

#include <cmath>

namespace example {

/// A monitor's counters and headroom for prometheus-cpp, under the names that Python's Collector
/// gives them. A server passes it to `prometheus::Exposer::RegisterCollectable`.
class Metrics final : public prometheus::Collectable {
 public:
  explicit Metrics(const halfwatch::Monitor& monitor) : monitor_(monitor) {}

  [[nodiscard]] std::vector<prometheus::MetricFamily> Collect() const override {
    const halfwatch::Counters counters = monitor_.counters();
    return {counter("requests", "Requests that have begun.", counters.requests),
            counter("watched", "Requests that ran under a watch.", counters.watched),
            counter("findings", "Findings in the reports of requests.", counters.findings),
            counter("bad_results", "Results with NaN or Inf, or all zero.", counters.bad_results),
            counter("not_reproduced", "Bad results that were right in a rerun.",
                    counters.not_reproduced),
            headroom()};
  }

 private:
  static prometheus::MetricFamily counter(const std::string& name, const char* help,
                                          int64_t count) {
    prometheus::ClientMetric metric;
    metric.counter.value = static_cast<double>(count);
    return {"halfwatch_" + name + "_total", help, prometheus::MetricType::Counter, {metric}};
  }

  [[nodiscard]] prometheus::MetricFamily headroom() const {
    prometheus::MetricFamily family{"halfwatch_headroom",
                                    "The fewest bits that the module has had below its limit.",
                                    prometheus::MetricType::Gauge,
                                    {}};
    for (const halfwatch::Site& module : monitor_.report().modules()) {
      if (module.headroom == HUGE_VAL) continue;
      prometheus::ClientMetric& metric = family.metric.emplace_back();
      metric.label = {{"module", module.scope}};
      metric.gauge.value = module.headroom;
    }
    return family;
  }

  const halfwatch::Monitor& monitor_;
};

}  // namespace example
