"""Keeps Dynamo out of halfwatch's own functions, without importing it."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")

FRAMES: Any = torch._C._dynamo.eval_frame


def not_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Dynamo starts no graph in this function, but may in those that it calls."""
    skip = FRAMES._FrameExecStrategy(FRAMES._FrameAction.SKIP, FRAMES._FrameAction.DEFAULT)
    FRAMES.set_code_exec_strategy(function.__code__, skip)
    return function


def eagerly(function: Callable[P, T]) -> Callable[P, T]:
    """For what opens a watch: if a compiled function calls it, the rest of that call is eager.

    torch.compiler.disable would import dynamo, and switch it on again for the watch's block.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        FRAMES.set_eval_frame(None)
        return function(*args, **kwargs)

    functools.update_wrapper(call, function)
    vars(call)["_torchdynamo_disable"] = True
    return not_compiled(call)
