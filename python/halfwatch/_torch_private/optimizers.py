"""Hooks around the step of every optimizer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from .frames import not_compiled
from .patch import Patch

Hook = Callable[[torch.optim.Optimizer], None]


def hook_steps(patch: Patch, before: Hook, after: Hook) -> None:
    """To register a hook and remove it again would raise in any thread that is then running the
    hooks. So the tables stay as they are, and only what they list changes.
    """
    patch.wrap(_global_optimizer_pre_hooks, "values", lambda values: _and(values, before))
    patch.wrap(_global_optimizer_post_hooks, "values", lambda values: _and(values, after))


def _and(values: Callable[[], Any], hook: Hook) -> Callable[[], Any]:
    @not_compiled
    def call(optimizer: torch.optim.Optimizer, *_: object) -> None:
        hook(optimizer)

    return lambda: (*values(), call)


def is_skipping(optimizer: torch.optim.Optimizer) -> bool:
    """A GradScaler leaves it to a fused optimizer to skip a step."""
    return bool(getattr(optimizer, "found_inf", False))
