"""Module paths for the ops of each thread, from a wrapper around Module._call_impl.

Forward hooks would not do: their mere presence makes some modules leave their fused path, which
changes results. Nor would Module.__call__, whose code and locals the profiler reads.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _C
from ._patches import Patch, eager, not_compiled, reach_compiler, watching

ELSEWHERE = (
    "a module of the model ran on a thread that is not attached, where its ops were not watched; "
    "use: with watch.attach()"
)


_STOCK = torch.nn.Module.named_modules


class _Model:
    def __init__(self, discover: bool, warn: Callable[[str], None] | None) -> None:
        self.paths = _C.ModulePaths()
        self.discover = discover
        self.warn = warn


class _Thread(threading.local):
    """Its models may end in any order, as those of asyncio tasks do, and on any thread."""

    def __init__(self) -> None:
        self.models: list[_Model] = []
        self.capsules: list[object] = []  # of their paths; the first that knows a module names it


_thread = _Thread()
_all_models: list[_Model] = []


@not_compiled
def _unknown_module(module: torch.nn.Module) -> None:
    for model in _thread.models:
        if model.discover:  # nobody has passed this one in
            new = [part for part in module.modules() if part not in model.paths]
            model.paths.add(module, _STOCK)
            for part in new:
                weakref.finalize(part, model.paths.forget, id(part))
            return
    if not _thread.models and not _C.hook_active():
        for model in tuple(_all_models):
            if module in model.paths and (warn := model.warn):
                model.warn = None
                warn(ELSEWHERE)


def _named(original: Callable[..., Any]) -> Callable[..., Any]:
    tracing = torch.compiler.is_dynamo_compiling

    def call(*args: Any, **kwargs: Any) -> Any:
        if tracing():
            return original(*args, **kwargs)
        return _C.call_module(_thread.capsules, _unknown_module, args[0], original, args, kwargs)

    return call


_naming = Patch(lambda patch: patch.wrap(torch.nn.Module, "_call_impl", _named))


def _name_compiled(module: torch.nn.Module, undo: contextlib.ExitStack) -> None:
    """Module.compile() has bound _call_impl already."""
    attributes = vars(module)
    compiled = attributes["_compiled_call_impl"]

    @not_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return compiled(*args, **kwargs)
        return _C.call_module(_thread.capsules, _unknown_module, module, compiled, args, kwargs)

    def restore() -> None:
        if attributes.get("_compiled_call_impl") is call:
            attributes["_compiled_call_impl"] = compiled

    if getattr(compiled, "__code__", None) is not call.__code__:
        attributes["_compiled_call_impl"] = call
        undo.callback(restore)


@contextlib.contextmanager
def patched(
    model: torch.nn.Module | None,
    discover: bool = False,
    warn: Callable[[str], None] | None = None,
    eagerly: bool = False,
) -> Iterator[None]:
    """Gives this thread's ops the module paths of `model`, and compiled code its probes.

    `warn` is called if the model runs on a thread that is not watched. With `eagerly`, compiled
    code runs op by op.
    """
    entry = _Model(discover, warn)
    # The list keeps the modules' ids in use.
    modules, compiled = ([], []) if model is None else entry.paths.add(model, _STOCK)
    lists: list[tuple[list[Any], object]] = [
        (_all_models, entry),
        (_thread.models, entry),
        (_thread.capsules, entry.paths.capsule()),
    ]
    nothing = contextlib.nullcontext()
    with watching, _naming if modules or discover else nothing, eager if eagerly else nothing:
        reach_compiler()
        try:
            for items, item in lists:
                items.append(item)
            for module in compiled:
                _name_compiled(module, _naming.undo)
            yield
        finally:
            for items, item in lists:
                items.remove(item)
