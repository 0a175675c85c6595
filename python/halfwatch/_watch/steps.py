"""The steps of a training run, as its optimizers take them."""

import weakref
from collections.abc import MutableMapping
from typing import Any

import torch

from .. import _C
from .._torch_private.dispatch import unwatched
from .._torch_private.optimizers import hook_steps, is_skipping
from .._torch_private.patch import Patch
from .threads import Wrapped


def _weights_of(optimizer: Any) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


class Steps:
    """Counts those of one watch. Of several optimizers, each with its own weights, the first to
    step ends the step.
    """

    def __init__(self, watch: _C.Watch) -> None:
        self.watch = watch
        self._number = 0
        self._by_hand = False
        self._updated: set[int] = set()  # the weights that the last step updated

    def go_to(self, number: int) -> None:
        """From now on, no optimizer ends a step."""
        self._number, self._by_hand = number, True
        self.watch.set_step(number)

    def end(self) -> None:
        just_ended = bool(self._updated) and not self._by_hand
        self.go_to(self._number + (not just_ended))

    def optimizer_begins(self, optimizer: object) -> None:
        if self._by_hand or not self._updated:
            return
        if self._updated & _weights_of(optimizer):
            self._updated.clear()
        else:
            self.watch.set_step(self._number - 1)

    def optimizer_ends(self, optimizer: object) -> None:
        if not self._by_hand:
            self._number += not self._updated
            self._updated |= _weights_of(optimizer)
            self.watch.set_step(self._number)


running_steps: dict[object, Steps] = {}


def _of_this_thread() -> list[Steps]:
    return [steps for steps in tuple(running_steps.values()) if steps.watch.hears_this_thread()]


_last_rates: MutableMapping[torch.optim.Optimizer, list[float]] = weakref.WeakKeyDictionary()


def _plainly_updated(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """The weights that this step is meant to move, if any of the optimizer's are narrow.

    Another library's optimizer may carry what rounding takes off into its next step, and L-BFGS
    stops when it is done. A schedule's warm-up and its tail are meant to be slow.
    """
    step = type(optimizer).step
    if not step.__module__.startswith("torch.optim.") or isinstance(optimizer, torch.optim.LBFGS):
        return []
    if not _has_narrow_weights(optimizer):
        return []
    rates = [float(group["lr"]) for group in optimizer.param_groups]
    steady, _last_rates[optimizer] = _last_rates.get(optimizer) == rates, rates
    weights = []
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        # With no scheduler, a rate below the default is the group's own, or a schedule by hand.
        unscheduled = rate if steady else optimizer.defaults["lr"]
        if 2 * rate > group.get("max_lr", group.get("initial_lr", unscheduled)):
            weights += group["params"]
    return weights


def _has_narrow_weights(optimizer: torch.optim.Optimizer) -> bool:
    return any(one.itemsize == 2 for group in optimizer.param_groups for one in group["params"])


def _before_step(optimizer: torch.optim.Optimizer) -> None:
    if not (watches := _of_this_thread()):
        return
    epsilons = [group.get("eps") for group in optimizer.param_groups]
    epsilon = min((one for one in epsilons if isinstance(one, float)), default=0.0)
    with unwatched():
        weights = _plainly_updated(optimizer)
    for steps in watches:
        steps.optimizer_begins(optimizer)
        steps.watch.begin_update(type(optimizer).__name__, epsilon, weights)


def _after_step(optimizer: torch.optim.Optimizer) -> None:
    for steps in _of_this_thread():
        with unwatched():  # it waits for a GPU, so only where it matters
            skipped = _has_narrow_weights(optimizer) and is_skipping(optimizer)
        try:
            steps.watch.end_update(skipped)
        finally:
            steps.optimizer_ends(optimizer)


def _counted_if_skipped(original: Wrapped) -> Wrapped:
    def step(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        watches = _of_this_thread()
        for steps in watches:
            steps.optimizer_begins(optimizer)
        result = original(scaler, optimizer, *args, **kwargs)
        for steps in watches:
            steps.optimizer_ends(optimizer)
        return result

    return step


def _install(patch: Patch) -> None:
    hook_steps(patch, _before_step, _after_step)
    patch.wrap(torch.amp.GradScaler, "step", _counted_if_skipped)


following_optimizers = Patch(_install)
