"""A callback for Lightning's `Trainer`."""

import importlib
import importlib.util
from typing import Any

from typing_extensions import Unpack

from .. import _C
from .._watch.options import Options
from .._watch.training import SampledSteps

__all__ = ["HalfwatchCallback"]

# Lightning is published under two names, and a trainer of one refuses the callbacks of the other.
_PACKAGES = [
    name
    for name in ("lightning.pytorch", "pytorch_lightning")
    if importlib.util.find_spec(name.partition(".")[0])
]
_CALLBACKS = [importlib.import_module(name).Callback for name in _PACKAGES or ["lightning"]]


class HalfwatchCallback(*_CALLBACKS):  # type: ignore[misc]
    """Watches one optimizer step in `every`, those after a bad loss, and those just before an
    overflow that it foresees. Pass it in the trainer's `callbacks`.
    """

    def __init__(self, every: int = 1, **options: Unpack[Options]) -> None:
        self._steps = SampledSteps(every, dict(options))

    @property
    def report(self) -> _C.Report:
        """The totals of this rank's steps so far, also after an exception."""
        return self._steps.report

    def on_train_batch_start(self, trainer: Any, module: Any, *_: object) -> None:
        if not self._steps.running:
            self._steps.begin(module, trainer.global_step)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        self._steps.add_loss(loss)

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        if trainer.global_step > self._steps.step:  # else gradients are being accumulated
            self._end(trainer)

    def on_train_epoch_end(self, trainer: Any, *_: object) -> None:
        self._end(trainer)

    def on_validation_end(self, trainer: Any, *_: object) -> None:
        self._steps.check_evaluation(trainer.callback_metrics)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._steps.check_weights(module)

    def on_exception(self, *_: object) -> None:
        self._steps.abandon()

    def _end(self, trainer: Any) -> None:
        if metrics := self._steps.end():
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=self._steps.step)
