"""Module paths for the ops of each thread, from a wrapper around Module._call_impl.

Forward hooks would not do: their mere presence makes some modules leave their fused path, which
changes results. Nor would Module.__call__, whose code and locals the profiler reads.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import _C
from ._patches import Patch, eager, not_compiled, reach_compiler, watching

ELSEWHERE = (
    "a module of the model ran on a thread that is not attached, where its ops were not watched; "
    "use: with watch.attach()"
)


_STOCK = torch.nn.Module.named_modules
# They may end in any order, as those of asyncio tasks do, and on any thread.
_open: list["Patched"] = []


@not_compiled
def _unknown_module(module: torch.nn.Module) -> None:
    own = [model for model in tuple(_open) if model.thread == threading.get_ident()]
    if model := next((model for model in own if model.discover), None):
        new = [part for part in module.modules() if part not in model.paths]
        model.paths.add(module, _STOCK)
        for part in new:
            weakref.finalize(part, model.paths.forget, id(part))
    elif not own and not _C.hook_active():
        for model in tuple(_open):
            if module in model.paths and (warn := model.warn):
                model.warn = None
                warn(ELSEWHERE)


def _named(original: Callable[..., Any]) -> Callable[..., Any]:
    tracing = torch.compiler.is_dynamo_compiling

    def call(*args: Any, **kwargs: Any) -> Any:
        if tracing():
            return original(*args, **kwargs)
        return _C.call_module(args[0], original, args, kwargs, _unknown_module)

    return call


_naming = Patch(lambda patch: patch.wrap(torch.nn.Module, "_call_impl", _named))


def _name_compiled(module: torch.nn.Module) -> None:
    """Module.compile() has bound _call_impl already."""
    attributes = vars(module)
    compiled = attributes["_compiled_call_impl"]

    @not_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return compiled(*args, **kwargs)
        return _C.call_module(module, compiled, args, kwargs, _unknown_module)

    def restore() -> None:
        if attributes.get("_compiled_call_impl") is call:
            attributes["_compiled_call_impl"] = compiled

    if getattr(compiled, "__code__", None) is not call.__code__:
        attributes["_compiled_call_impl"] = call
        _naming.undo.append(restore)


class Patched:
    """Gives this thread's ops the module paths of `model`, and compiled code its probes.

    With `discover`, any other module gets paths when it is first called. `warn` is called if the
    model runs on a thread that is not watched. With `eagerly`, compiled code runs op by op.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        discover: bool = False,
        warn: Callable[[str], None] | None = None,
        eagerly: bool = False,
    ) -> None:
        self.discover, self.warn, self.thread = discover, warn, threading.get_ident()
        self.paths = _C.ModulePaths()
        # The first list keeps the modules' ids in use.
        self._modules, self._compiled = ([], []) if model is None else self.paths.add(model, _STOCK)
        self._wanted = [watching]
        if model is not None or discover:
            self._wanted.append(_naming)
        if eagerly:
            self._wanted.append(eager)
        self._entered: list[Patch] = []

    def __enter__(self) -> None:
        _open.append(self)
        try:
            self.paths.open()
            for patch in self._wanted:
                patch.enter()
                self._entered.append(patch)
            reach_compiler()
            for module in self._compiled:
                _name_compiled(module)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        _open.remove(self)
        self.paths.close()
        while self._entered:
            self._entered.pop().leave()
