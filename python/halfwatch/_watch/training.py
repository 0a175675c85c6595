"""What the trainers' callbacks share: a watch over every Nth step, and the totals of them all."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import torch

from .. import _C
from .._torch_private.dispatch import unwatched
from .sampling import Sampling
from .watch import Watch

_log = logging.getLogger("halfwatch")


def _are_ruined(weights: list[torch.Tensor]) -> bool:
    return not _C.worst_in(weights) <= 0  # -Inf alone may be a mask


class SampledSteps:
    def __init__(self, every: int, options: dict[str, Any]) -> None:
        if not isinstance(every, int) or every < 1:
            raise _C.Error(f"every must be a whole number of at least 1, not {every!r}")
        self._every, self._options = every, options
        self._start_over()

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer that spawns its ranks pickles its callbacks."""
        return SampledSteps, (self._every, self._options)

    def _start_over(self) -> None:
        callback = self._options.get("callback")

        def announce(finding: _C.Finding) -> None:
            _log.warning("%s", str(finding).rstrip())
            if callback is not None:
                callback(finding)

        self._sampling = Sampling(self._every, False, self._options | {"callback": announce})
        self.step = -1
        self.running = False
        self._watch: Watch | None = None
        self._weights: list[torch.Tensor] = []
        self._losses: list[torch.Tensor] = []
        self._foreseen: set[str] = set()
        self._ruined = False

    @property
    def report(self) -> _C.Report:
        return self._sampling.sampler.report()

    def begin(self, model: torch.nn.Module, step: int) -> None:
        self.abandon()
        if step < self.step:  # another run
            self._start_over()
        self.step, self.running = step, True
        if not self._sampling.sampler.admit(step):
            return
        self._weights = list(model.parameters())
        # All that follows from weights that a known fault has ruined is no news.
        self._ruined = self._ruined and _are_ruined(self._weights)
        if not self._ruined:
            self._watch = self._sampling.watch(model).__enter__()
            self._watch._count_from(step)

    def add_loss(self, loss: object) -> None:
        if self.running and isinstance(loss, torch.Tensor):
            with unwatched():
                self._losses.append(loss.detach())

    def end(self) -> dict[str, float]:
        """Returns what to log, which is nothing for a step that was not watched."""
        report = self._close(None)
        if report is None or not report.counts.ops:
            return {}
        return self._look_ahead()

    def check_evaluation(self, metrics: Mapping[str, Any]) -> None:
        """It is not watched, so only its losses can show a fault."""
        losses = [
            torch.as_tensor(value)
            for name, value in metrics.items()
            if "loss" in name and isinstance(value, float | torch.Tensor)
        ]
        self._check("an evaluation", losses)

    def check_weights(self, model: torch.nn.Module) -> None:
        """No loss shows what the last step has done."""
        weights: list[torch.Tensor] = list(model.parameters())
        if not self._ruined and _are_ruined(weights):
            self._check("training", weights)

    def _check(self, label: str, tensors: list[torch.Tensor]) -> None:
        if worst := _C.worst_in(tensors):
            self._sampling.close(label, self._sampling.look_at(worst, None))

    def abandon(self) -> None:
        """For a step that an exception has cut short."""
        with contextlib.suppress(Exception):  # a reaction to a finding comes too late
            self._close(Exception)

    def _close(self, raised: type[BaseException] | None) -> _C.Report | None:
        if not self.running:
            return None
        watch, losses, weights = self._watch, self._losses, self._weights
        self.running, self._watch, self._losses, self._weights = False, None, [], []
        try:
            if watch is not None:
                watch.__exit__(raised, None, None)
        finally:
            own = watch._report if watch else None
            if raised is not None or self._ruined:
                attempt = self._sampling.sampler.look_at_exception("", own)
            else:
                attempt = self._sampling.look_at(_C.worst_in(losses), own)
            report = self._sampling.close(f"step {self.step}", attempt)
            if own and own.findings:
                self._ruined = _are_ruined(weights)
        return report

    def _look_ahead(self) -> dict[str, float]:
        report = self.report
        now = [module.headroom[-1] for module in report.history if module.steps[-1] == self.step]
        metrics: dict[str, float] = {"halfwatch/findings": len(report.findings)}
        if now:
            metrics["halfwatch/headroom"] = max(min(now), 0.0)
        if soonest := next((trend for trend in report.trends if trend.step == self.step), None):
            metrics["halfwatch/overflow_step"] = soonest.overflow_step
            if soonest.scope not in self._foreseen:
                self._foreseen.add(soonest.scope)
                _log.warning("halfwatch: %s", soonest)
            # An overflow in a step that is not watched may leave only ruined weights to look at.
            if soonest.overflow_step <= self.step + 2 * self._every:
                self._sampling.sampler.watch_next(self._every)
        return metrics
