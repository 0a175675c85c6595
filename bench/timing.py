"""Variants timed side by side."""

import statistics
import time
from collections.abc import Callable, Sequence


def side_by_side(
    variants: Sequence[Callable[[], object]], rounds: int
) -> tuple[float, list[float]]:
    """The first variant's median seconds, and the median ratio of each other one to it."""
    seconds: list[list[float]] = [[] for _ in variants]
    for round_ in range(rounds):
        for step in range(len(variants)):
            which = (round_ + step) % len(variants)
            start = time.perf_counter()
            variants[which]()
            seconds[which].append(time.perf_counter() - start)
    plain, *others = seconds
    ratios = [statistics.median(a / b for a, b in zip(s, plain, strict=True)) for s in others]
    return statistics.median(plain), ratios
