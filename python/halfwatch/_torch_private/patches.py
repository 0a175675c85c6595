"""What is changed in torch while any watch lasts, and put back after the last one."""

import contextlib
import functools
import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import _C
from .dispatch import unwatched
from .patch import Patch

running_watches: set[_C.Watch] = set()


def cannot_attach(why: object) -> _C.Error:
    return _C.Error(f"probes cannot attach to the Inductor of torch {torch.__version__}: {why}")


@functools.cache
def inductor() -> Any:
    """Our module for it, which takes seconds to import."""
    try:
        return importlib.import_module(".compiler.inductor", __package__)
    except (ImportError, AttributeError) as error:
        raise cannot_attach(error) from error


@functools.cache
def _dynamo() -> Any:
    return importlib.import_module(".compiler.dynamo", __package__)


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
    patch.undo.append(stance.close)
    stance.enter_context(torch.compiler.set_stance("force_eager"))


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
        with unwatched():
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


def _forgetting_swap(original: Callable[..., Any]) -> Callable[..., Any]:
    """Module.to may swap its tensors, which torch refuses while a weak reference to one exists."""

    def swap(*tensors: torch.Tensor) -> Any:
        for watch in tuple(running_watches):
            for tensor in tensors:
                watch.forget(tensor)
        return original(*tensors)

    return swap


def _announced_pickling(original: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(tensor: torch.Tensor, protocol: int) -> Any:
        _C.taken_out(tensor)
        return original(tensor, protocol)

    return reduce


def _install(patch: Patch) -> None:
    patch.undo.append(functools.partial(_C.watch_host_reads, False))
    _C.watch_host_reads(True)
    patch.wrap(torch.Tensor, "_reduce_ex_internal", _announced_pickling)
    patch.wrap(torch._C, "_swap_tensor_impl", _forgetting_swap)
    patch.wrap(torch.inference_mode, "__exit__", _checked_exit)
    patch.wrap(torch.cuda.CUDAGraph, "replay", _declared_replay)
    patch.wrap(torch.UntypedStorage, "resize_", _announced_resize)
    patch.wrap(torch._tensor_str, "_str", _unwatched_text)
    if "torch._dynamo" not in sys.modules:
        patch.wrap(torch, "compile", _reaching_compile)


watching = Patch(_install)
# While this is entered too, compiled code runs eagerly on all threads.
eager = Patch(lambda _: None)
