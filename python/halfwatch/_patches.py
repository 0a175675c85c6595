"""What is changed in torch while any watch lasts, and put back after the last one.

Module.__call__ is wrapped in place of forward hooks, whose mere presence makes some modules leave
their fused path and so changes results.
"""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _C, _version

_C.set_host([f"{folder}/" for folder in (_version.HERE, *torch.__path__)])
_KEY: Any = torch._C._parse_dispatch_key(_C.hook_key())


def _let_higher_order_ops_through() -> None:
    """torch.cond, flex_attention and the like dispatch in Python, and refuse a key they lack."""
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(_KEY)


_let_higher_order_ops_through()


class _Names(threading.local):
    def __init__(self) -> None:
        self.paths: dict[int, str] = {}  # by the id of a module
        self.discover = False


_names = _Names()
_lock = threading.RLock()


class _Patch:
    """Installed by its first user, and undone after its last."""

    def __init__(self, install: Callable[["_Patch"], None]) -> None:
        self._install = install
        self.users = 0
        self.undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        with _lock:
            if self.users == 0:
                self._install(self)
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with _lock:
            self.users -= 1
            if self.users == 0:
                self.undo.close()

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Callable[..., Any]]) -> None:
        original = getattr(owner, name)
        wrapped = functools.update_wrapper(wrapper(original), original)
        setattr(owner, name, wrapped)

        def restore() -> None:
            if getattr(owner, name) is wrapped:
                setattr(owner, name, original)

        self.undo.callback(restore)


def _discover(root: torch.nn.Module) -> str:
    """Names a model that nobody passed in, when it is first called."""
    paths = _names.paths
    for path, module in root.named_modules():
        if id(module) not in paths:
            weakref.finalize(module, paths.pop, id(module), None)
        paths[id(module)] = path
    return ""


def _named_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        path = _names.paths.get(id(args[0]))
        if path is None and _names.discover:
            path = _discover(args[0])
        if not path:
            return original(*args, **kwargs)
        return _C.call_in_module(path, original, args, kwargs)

    return call


def _run_eagerly() -> None:
    with _lock:
        if _watching.users:
            _watching.undo.enter_context(torch.compiler.set_stance("force_eager"))


def _eager_compile(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile_(*args: Any, **kwargs: Any) -> Any:
        _run_eagerly()
        return original(*args, **kwargs)

    return compile_


def _declared_replay(original: Callable[..., Any]) -> Callable[..., Any]:
    def replay(*args: Any, **kwargs: Any) -> Any:
        _C.declare_unobserved("CUDA graph", "a replayed graph bypasses the dispatcher")
        return original(*args, **kwargs)

    return replay


def _unwatched_text(original: Callable[..., Any]) -> Callable[..., Any]:
    """To print a tensor, torch picks out its finite values, which would pass for a repair."""

    def text_of(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(_KEY)):
            return original(*args, **kwargs)

    return text_of


def _install(patch: _Patch) -> None:
    patch.wrap(torch.cuda.CUDAGraph, "replay", _declared_replay)
    patch.wrap(torch._tensor_str, "_str", _unwatched_text)
    if "torch._dynamo" in sys.modules:
        patch.undo.enter_context(torch.compiler.set_stance("force_eager"))
    else:  # importing it takes seconds, so that waits until something is compiled
        patch.wrap(torch, "compile", _eager_compile)


_watching = _Patch(_install)
# Apart from the rest, since Python has to update every subclass of Module for it.
_naming = _Patch(lambda patch: patch.wrap(torch.nn.Module, "__call__", _named_call))


@contextlib.contextmanager
def patched(model: torch.nn.Module | None, discover: bool = False) -> Iterator[None]:
    """Gives this thread's ops the module paths of `model`, and keeps compiled code eager."""
    modules = [] if model is None else list(model.named_modules())  # keeps their ids in use
    outer = _names.paths, _names.discover
    thread = threading.get_ident()
    _names.paths = {id(module): path for path, module in modules} | outer[0]
    _names.discover |= discover
    try:
        with _watching, _naming if modules or discover else contextlib.nullcontext():
            yield
    finally:
        if threading.get_ident() == thread:
            _names.paths, _names.discover = outer
