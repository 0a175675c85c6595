"""What is changed in torch while any watch lasts, and put back after the last one."""

import contextlib
import functools
import importlib
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from . import _C, _version
from ._distributed import LocalOps

P = ParamSpec("P")
T = TypeVar("T")

_C.become_host([f"{folder}/" for folder in (_version.HERE, *torch.__path__)], LocalOps())
_KEY: Any = torch._C._parse_dispatch_key(_C.hook_key())
HOOK_KEYS = torch.DispatchKeySet(_KEY)
_FRAMES: Any = torch._C._dynamo.eval_frame


def _let_higher_order_ops_through() -> None:
    """torch.cond, flex_attention and the like dispatch in Python, and refuse a key they lack."""
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(_KEY)


_let_higher_order_ops_through()


_lock = threading.RLock()


def not_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Dynamo starts no graph in this function, but may in those that it calls."""
    skip = _FRAMES._FrameExecStrategy(_FRAMES._FrameAction.SKIP, _FRAMES._FrameAction.DEFAULT)
    _FRAMES.set_code_exec_strategy(function.__code__, skip)
    return function


def eagerly(function: Callable[P, T]) -> Callable[P, T]:
    """For what opens a watch: if a compiled function calls it, the rest of that call is eager.

    torch.compiler.disable would import dynamo, and switch it on again for the watch's block.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        _FRAMES.set_eval_frame(None)
        return function(*args, **kwargs)

    functools.update_wrapper(call, function)
    vars(call)["_torchdynamo_disable"] = True
    return not_compiled(call)


class Patch:
    """Installed by its first user, and undone after its last."""

    def __init__(self, install: Callable[["Patch"], None]) -> None:
        self._install = install
        self.users = 0
        self.undo: list[Callable[[], object]] = []
        self._wrapped: dict[str, Any] = {}  # by name, from the last time

    def enter(self) -> None:
        with _lock:
            self.users += 1
            if self.users == 1:
                try:
                    self._install(self)
                except BaseException:
                    self.leave()
                    raise

    def leave(self) -> None:
        with _lock:
            self.users -= 1
            while self.undo and not self.users:
                self.undo.pop()()

    def include(self, other: "Patch") -> None:
        """Keeps `other` installed from now on, for as long as this one is."""
        with _lock:
            if self.users and not other.users:
                other.enter()
                self.undo.append(other.leave)

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Callable[..., Any]]) -> None:
        original = getattr(owner, name)
        wrapped = self._wrapped.get(name)
        if wrapped is None or wrapped.__wrapped__ is not original:
            wrapped = functools.update_wrapper(not_compiled(wrapper(original)), original)
            self._wrapped[name] = wrapped
        setattr(owner, name, wrapped)

        def restore() -> None:
            if getattr(owner, name) is wrapped:
                setattr(owner, name, original)

        self.undo.append(restore)


def cannot_attach(why: object) -> _C.Error:
    return _C.Error(f"probes cannot attach to the Inductor of torch {torch.__version__}: {why}")


@functools.cache
def inductor() -> Any:
    """Our module for it, which takes seconds to import."""
    try:
        return importlib.import_module("._inductor", __package__)
    except (ImportError, AttributeError) as error:
        raise cannot_attach(error) from error


@functools.cache
def _dynamo() -> Any:
    return importlib.import_module("._dynamo", __package__)


def _install_instrumented(patch: Patch) -> None:
    try:
        _dynamo().install(patch)
    except (ImportError, AttributeError) as error:
        _force_eager(patch)
        logging.getLogger("halfwatch").warning(ran_eagerly(cannot_attach(error)))


def ran_eagerly(why: object) -> str:
    return f"torch.compile'd code ran eagerly, so its results may differ from unwatched ones: {why}"


def _force_eager(patch: Patch) -> None:
    stance = contextlib.ExitStack()
    stance.enter_context(torch.compiler.set_stance("force_eager"))
    patch.undo.append(stance.close)


def _watch_graphs(patch: Patch) -> None:
    with contextlib.suppress(_C.Error, AttributeError):  # then compiled code runs eagerly
        inductor().watch_graphs(patch)


_instrumented, _stance, _graphs = (
    Patch(_install_instrumented),
    Patch(_force_eager),
    Patch(_watch_graphs),
)


def reach_compiler(now: bool = False) -> None:
    """Patches as much of torch.compile as is loaded. Importing it would take seconds."""
    if now or "torch._dynamo" in sys.modules:
        watching.include(_instrumented)
        eager.include(_stance)
    if "torch._inductor.output_code" in sys.modules:
        watching.include(_graphs)


def _reaching_compile(original: Callable[..., Any]) -> Callable[..., Any]:
    def compile_(*args: Any, **kwargs: Any) -> Any:
        reach_compiler(now=True)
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
        with torch._C._ExcludeDispatchKeyGuard(HOOK_KEYS):
            return original(*args, **kwargs)

    return text_of


def _checked_exit(original: Callable[..., Any]) -> Callable[..., Any]:
    """The mode's end switches the hook on again, which would hide that it had been off."""

    def exit_(*args: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            _C.check_hook()
        return original(*args)

    return exit_


def _announced_resize(original: Callable[..., Any]) -> Callable[..., Any]:
    """FSDP frees each weight so after its layer, and the dispatcher never hears of it."""

    def resize_(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        _C.before_resize(storage)
        return original(storage, *args, **kwargs)

    return resize_


def _install(patch: Patch) -> None:
    patch.wrap(torch.inference_mode, "__exit__", _checked_exit)
    patch.wrap(torch.cuda.CUDAGraph, "replay", _declared_replay)
    patch.wrap(torch.UntypedStorage, "resize_", _announced_resize)
    patch.wrap(torch._tensor_str, "_str", _unwatched_text)
    if "torch._dynamo" not in sys.modules:
        patch.wrap(torch, "compile", _reaching_compile)


watching = Patch(_install)
# While this is entered too, compiled code runs eagerly on all threads.
eager = Patch(lambda _: None)
