"""Module paths for the ops of each thread, from a wrapper around Module._call_impl.

Forward hooks would not do: their mere presence makes some modules leave their fused path, which
changes results. Nor would Module.__call__, whose code and locals the profiler reads.
"""

import contextlib
import dataclasses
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


@dataclasses.dataclass(eq=False)
class _Model:
    paths: dict[int, str]  # by the id of a module
    discover: bool
    warn: Callable[[str], None] | None


class _Thread:
    """Its models may end in any order, as those of asyncio tasks do, and on any thread."""

    def __init__(self) -> None:
        self.models: list[_Model] = []
        self.paths: dict[int, str] = {}
        self.discover = False

    def update(self) -> None:
        paths: dict[int, str] = {}
        for model in reversed(self.models):
            paths |= model.paths
        self.paths, self.discover = paths, any(model.discover for model in self.models)


class _Local(threading.local):
    def __init__(self) -> None:
        self.thread = _Thread()


_local = _Local()
_all_models: list[_Model] = []


def _forget(thread: _Thread, model: _Model, key: int) -> None:
    thread.paths.pop(key, None)
    model.paths.pop(key, None)


@not_compiled
def _discover(thread: _Thread, root: torch.nn.Module) -> None:
    """Names a model that nobody passed in, when it is first called."""
    model = next(model for model in thread.models if model.discover)
    for path, module in root.named_modules():
        if id(module) not in thread.paths:
            weakref.finalize(module, _forget, thread, model, id(module))
        thread.paths[id(module)] = model.paths[id(module)] = path


@not_compiled
def _unknown_module(thread: _Thread, module: torch.nn.Module) -> None:
    if thread.discover:
        _discover(thread, module)
    elif not thread.models and not _C.hook_active():
        for model in tuple(_all_models):
            if id(module) in model.paths and (warn := model.warn):
                model.warn = None
                warn(ELSEWHERE)


@not_compiled
def _call(module: torch.nn.Module, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    thread = _local.thread
    path = thread.paths.get(id(module))
    if path:
        return _C.call_in_module(path, fn, args, kwargs)
    if path is None:
        _unknown_module(thread, module)
    return fn(*args, **kwargs)


def _named(original: Callable[..., Any]) -> Callable[..., Any]:
    tracing = torch.compiler.is_dynamo_compiling

    def call(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if tracing() else _call(args[0], original, args, kwargs)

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
        return _call(module, compiled, args, kwargs)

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
    modules = [] if model is None else list(model.named_modules())  # keeps their ids in use
    entry = _Model({id(module): path for path, module in modules}, discover, warn)
    thread = _local.thread
    nothing = contextlib.nullcontext()
    with watching, _naming if modules or discover else nothing, eager if eagerly else nothing:
        reach_compiler()
        try:
            thread.models.append(entry)
            _all_models.append(entry)
            thread.update()
            for _, module in modules:
                if "_compiled_call_impl" in vars(module) and module._compiled_call_impl:
                    _name_compiled(module, _naming.undo)
            yield
        finally:
            _all_models.remove(entry)
            thread.models.remove(entry)
            thread.update()
