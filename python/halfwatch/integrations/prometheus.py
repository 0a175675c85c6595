"""A monitor's counters and headroom, for prometheus-client."""

import math
from collections.abc import Iterator

from prometheus_client import registry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from .._watch.monitor import Monitor

__all__ = ["Collector"]

_COUNTERS = {
    "requests": "Requests that have begun.",
    "watched": "Requests that ran under a watch.",
    "findings": "Findings in the reports of requests, repeats included.",
    "bad_results": "Results with NaN or Inf, or all zero, that are not known to be meant.",
    "not_reproduced": "Bad results that were right when the request ran again.",
}


class Collector(registry.Collector):
    """Exports a monitor: `prometheus_client.REGISTRY.register(Collector(monitor))`.

    Its metrics' names begin with `prefix`, which must differ among the monitors of one registry.
    """

    def __init__(self, monitor: Monitor, prefix: str = "halfwatch") -> None:
        self._monitor, self._prefix = monitor, prefix

    def collect(self) -> Iterator[Metric]:
        """The counters, and the least headroom that each module has had."""
        counters = self._monitor.counters
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"{self._prefix}_{name}", meaning, counters[name])
        headroom = GaugeMetricFamily(
            f"{self._prefix}_headroom",
            "The fewest bits that the module has had between its values and their format's limit.",
            labels=["module"],
        )
        for module in self._monitor.report.modules:
            if module.headroom < math.inf:
                headroom.add_metric([module.scope], module.headroom)
        yield headroom
