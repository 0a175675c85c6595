"""A callback for the `Trainer` of transformers."""

import functools
import sys
import threading
import traceback
from types import CodeType, FrameType
from typing import Any

from transformers import Trainer, TrainerCallback
from typing_extensions import Unpack

from .. import _C
from .._watch.options import Options
from .._watch.training import SampledSteps

__all__ = ["HalfwatchCallback"]


def _stack_from(frame: FrameType | None) -> list[FrameType]:
    return [one for one, _ in traceback.walk_stack(frame)] if frame else []


class HalfwatchCallback(TrainerCallback):  # type: ignore[misc]
    """Watches one optimizer step in `every`, those after a bad loss, and those just before an
    overflow that it foresees. Pass it in the trainer's `callbacks`.
    """

    def __init__(self, every: int = 1, **options: Unpack[Options]) -> None:
        self._steps = SampledSteps(every, dict(options))
        self._metrics: dict[str, float] = {}
        self._loop: tuple[int, CodeType] | None = None  # the thread and the method that train

    @property
    def report(self) -> _C.Report:
        """The totals of this rank's steps so far, also after an exception."""
        if self._loop is not None:
            thread, method = self._loop
            stack = _stack_from(sys._current_frames().get(thread))
            if all(frame.f_code is not method for frame in stack):
                self._steps.abandon()
        return self._steps.report

    def on_train_begin(self, *_: object, **__: object) -> None:
        # A callback is given neither the loss, nor exceptions, nor the trainer that has them.
        for frame in _stack_from(sys._getframe()):
            if isinstance(trainer := frame.f_locals.get("self"), Trainer):
                self._loop = threading.get_ident(), frame.f_code
                self._join(trainer)
                return

    def _join(self, trainer: Any) -> None:
        # The loggers are callbacks, and get only what those before them add to the logs.
        callbacks = trainer.callback_handler.callbacks
        if self in callbacks:
            callbacks.insert(0, callbacks.pop(callbacks.index(self)))
        training_step = trainer.training_step
        if getattr(training_step, "halfwatch", None) is self:
            return

        @functools.wraps(training_step)
        def with_loss(*args: Any, **kwargs: Any) -> Any:
            try:
                loss = training_step(*args, **kwargs)
            except BaseException:
                self._steps.abandon()
                raise
            self._steps.add_loss(loss)
            return loss

        vars(with_loss)["halfwatch"] = self
        trainer.training_step = with_loss

    def on_step_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        self._steps.begin(model, state.global_step)

    def on_step_end(self, *_: object, **__: object) -> None:
        if metrics := self._steps.end():
            if (least := self._metrics.get("halfwatch/headroom")) is not None:
                metrics["halfwatch/headroom"] = min(least, metrics.get("halfwatch/headroom", least))
            self._metrics = metrics

    def on_epoch_end(self, *_: object, **__: object) -> None:
        self._steps.abandon()  # another callback has stopped the epoch between two batches

    def on_evaluate(self, *_: object, metrics: dict[str, Any], **__: object) -> None:
        self._steps.check_evaluation(metrics)

    def on_train_end(self, *_: object, model: Any, **__: object) -> None:
        self._steps.check_weights(model)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        metrics, self._metrics = self._metrics, {}
        logs.update(metrics)
        for entry in state.log_history[-1:]:  # a copy of the logs
            entry.update(metrics)
