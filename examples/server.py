"""A server on four threads that watches one request in 100.

Two of the others go wrong: one has input so loud that its scores overflow, and one is hit by a
stray write. The monitor explains both.

Usage: python server.py [requests [file for its metrics]]
"""

import resource
import sys
import threading

import prometheus_client
import torch

import halfwatch
from halfwatch.integrations.prometheus import Collector

WIDTH, SAMPLE_EVERY = 16, 100


class Attention(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.keys = torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = x @ self.keys(x).T
        return scores.softmax(-1) @ x


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main(requests: int, metrics: str | None) -> bool:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.ModuleDict({"attention": Attention()}).half().requires_grad_(False)
    tokens = torch.randn(WIDTH, WIDTH).half()
    monitor = halfwatch.Monitor(model, sample_every=SAMPLE_EVERY, rerun=True)
    prometheus_client.REGISTRY.register(Collector(monitor))  # start_http_server() would serve it

    loud, unlucky = (requests * tenths // 10 + SAMPLE_EVERY // 2 for tenths in (4, 7))
    struck, early_mib = threading.Event(), []

    def serve(request: int) -> torch.Tensor:
        x = tokens[: 4 + request % 8] * (500 if request == loud else 1)
        answer: torch.Tensor = model["attention"](x)
        if request == unlucky and not struck.is_set():
            struck.set()
            answer.numpy()[0, 0] = float("nan")
        return answer

    waiting = iter(range(requests))

    def work() -> None:
        for request in waiting:
            monitor.run(f"request {request}", lambda: serve(request))  # noqa: B023  (called at once)
            if request == requests // 2:
                early_mib.append(peak_mib())

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    report, counters = monitor.report, monitor.counters
    print(f"{counters.watched} of {counters.requests} requests watched;", end=" ")
    print(f"at most {early_mib[0]:.1f} MiB after half of them, {peak_mib():.1f} MiB after all\n")
    print(report)
    if metrics:
        prometheus_client.write_to_textfile(metrics, prometheus_client.REGISTRY)
    named = [(one.kind, one.label) for one in report.findings[:1]]
    counted = counters.bad_results, counters.not_reproduced
    return named == [("overflow", f"request {loud}")] and counted == (2, 1)


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 200_000
    if count < 2000:
        sys.exit("usage: server.py [requests, at least 2000 [file for its metrics]]")
    sys.exit(0 if main(count, sys.argv[2] if len(sys.argv) > 2 else None) else 1)
