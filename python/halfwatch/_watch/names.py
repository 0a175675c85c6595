"""Module paths for the ops of each thread, and the patches that any kind of watch needs."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _C
from .._torch_private.frames import not_compiled
from .._torch_private.modules import ModuleCalls
from .._torch_private.patch import Patch
from .._torch_private.patches import eager, reach_compiler, watching
from .models import tensors_in
from .threads import following_threads

_STOCK = torch.nn.Module.named_modules
# They may end in any order, as those of asyncio tasks do, and on any thread.
_open: dict["Patched", None] = {}


@not_compiled
def _unknown_module(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if paths := next((paths for paths in _C.ModulePaths.opened() if paths.discovers), None):
        new = [part for part in module.modules() if part not in paths]
        paths.add(module, _STOCK)
        for part in new:
            weakref.finalize(part, paths.forget, id(part)).atexit = False
    for patched in tuple(_open):
        if (elsewhere := patched.elsewhere) and module in patched.paths:
            elsewhere(tensors_in((args, kwargs)))


_module_calls = ModuleCalls(_unknown_module)


class Patched:
    """Gives this thread's ops the module paths of `model`, and compiled code its probes.

    With `discover`, any other module gets paths when it is first called. `elsewhere` gets the
    operands of each of the model's modules that runs on a thread to which these paths have not
    followed. With `eagerly`, compiled code runs op by op.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        discover: bool = False,
        elsewhere: Callable[[list[torch.Tensor]], None] | None = None,
        eagerly: bool = False,
    ) -> None:
        self.elsewhere = elsewhere
        self.paths = _C.ModulePaths()
        self.paths.discovers = discover
        # The first list keeps the modules' ids in use.
        self._modules, self._compiled = ([], []) if model is None else self.paths.add(model, _STOCK)
        self._wanted: list[Patch] = [watching, following_threads]
        if model is not None or discover:
            self._wanted.append(_module_calls)
        if eagerly:
            self._wanted.append(eager)

    @_C.entering
    def __enter__(self) -> None:
        _open[self] = None
        self.paths.open()
        for patch in self._wanted:
            patch.enter(self)
        reach_compiler()
        for module in self._compiled:
            _module_calls.add_compiled(module)

    @_C.leaving
    def __exit__(self, *_: object) -> None:
        pass

    def _close(self) -> None:
        _open.pop(self, None)
        self.elsewhere = None
        self.paths.close()
        for patch in reversed(self._wanted):
            patch.leave(self)
