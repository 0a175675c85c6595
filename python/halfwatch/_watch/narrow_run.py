"""Really runs a model in a narrow dtype for a forecast, and then puts it back."""

import contextlib
import dataclasses
import functools
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .. import _C
from .._base.text import as_utf8, cause_of
from .._torch_private.dispatch import unwatched
from .._torch_private.frames import not_compiled
from .caches import Caches
from .graph_model import GraphModel, graphs_in
from .models import as_module
from .options import Options
from .snapshot import Snapshot
from .watch import Scope, Watch


class _CannotRun(BaseException):
    """Going on would change what cannot be put back."""


@dataclasses.dataclass
class NarrowRun:
    report: _C.Report
    thrown: str


def _convert(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A watch sees the cast only if it loses small values, and then judges whether that matters."""
    with Scope("input") if _C.loses_small_values(tensor, dtype) else unwatched():
        return tensor.to(dtype, copy=True)


def _entry_points(kind: type) -> list[str]:
    """`forward`, and the likes of `generate` and `encode`."""
    names = {name for base in kind.__mro__ for name in vars(base) if not name.startswith("_")}
    own = sorted(names - set(vars(torch.nn.Module)))
    return ["forward", *(n for n in own if inspect.isfunction(inspect.getattr_static(kind, n)))]


class _Conversion:
    """What `model.to(dtype)` does, and a cast of whatever enters the model from outside."""

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        self._model, self._dtype = model, dtype
        self._parts = [part for part in model.modules() if not isinstance(part, GraphModel)]
        self._weights = [
            weight
            for part in self._parts
            for weight in (*part.parameters(False), *part.buffers(False))
        ]
        self._wide = {x.dtype for x in self._weights if x.is_floating_point()} or {torch.float32}
        self._modules = set(map(id, model.modules()))
        self._methods: set[object] = set()
        self._inside = threading.local()
        self.state, self.inputs = Snapshot(), Snapshot()
        self.thrown_inside: BaseException | None = None

    def is_possible(self) -> bool:
        return all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in self._weights)

    def apply(self, holder: object) -> None:
        self.state.add_generators()
        for weight in self._weights:
            dtype = self._dtype if weight.is_floating_point() else weight.dtype
            self.state.swap(weight, functools.partial(torch.Tensor.to, dtype=dtype, copy=True))
        self.state.add([self._model, holder], self._keep)
        entry_points = functools.cache(_entry_points)
        for module in self._parts:
            for name in entry_points(type(module)):  # type: ignore[arg-type]
                if method := getattr(module, name, None):
                    self._methods.add(getattr(inspect.unwrap(method), "__code__", None))
                    vars(module)[name] = self._casting(method)

    def _keep(self, tensor: torch.Tensor) -> None:
        if type(tensor) is torch.Tensor:
            self.state.swap(tensor, torch.Tensor.clone)

    def _enter(self, tensor: torch.Tensor) -> None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.dtype == self._dtype:
            return
        dtype = self._dtype if tensor.dtype in self._wide else tensor.dtype
        self.inputs.swap(tensor, lambda own: _convert(own, dtype))

    def _is_under_a_method(self) -> bool:
        for frame, _ in traceback.walk_stack(sys._getframe(2)):
            if frame.f_code is run_narrow.__code__:
                break
            if frame.f_code in self._methods and id(frame.f_locals.get("self")) in self._modules:
                return True
        return False

    def _casting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        # Hooks would make some modules leave their fused path.
        @not_compiled
        def call(*args: Any, **kwargs: Any) -> Any:
            if getattr(self._inside, "value", False):
                return method(*args, **kwargs)
            # A method that was bound before it was wrapped has had its inputs in fp32.
            if self._is_under_a_method():
                raise _CannotRun
            self.inputs.add((*args, *kwargs.values()), self._enter)
            self._inside.value = True
            try:
                return method(*args, **kwargs)
            except Exception as error:
                self.thrown_inside = error
                raise
            finally:
                self._inside.value = False

        return functools.update_wrapper(call, method, updated=())


@contextlib.contextmanager
def _no_optimizer_steps() -> Iterator[None]:
    thread = threading.current_thread()

    def refuse(*_: object) -> None:
        if threading.current_thread() is thread:
            raise _CannotRun

    with register_optimizer_step_pre_hook(refuse):
        yield


def run_narrow(
    fn: Callable[[], object], holder: object, dtype: torch.dtype, options: Options
) -> NarrowRun | None:
    """None if the model cannot be run so, or if `fn` itself is not ready for that dtype."""
    if (model := as_module(holder)) is None or not (
        conversion := _Conversion(model, dtype)
    ).is_possible():
        return None

    def call() -> object:
        try:
            return fn()
        finally:
            conversion.inputs.restore()  # or their narrow values would outlive the watch

    caches = Caches(model, dtype)
    graphs = contextlib.ExitStack()
    try:
        for graph in graphs_in(model):
            graphs.enter_context(graph.converted(dtype))
        conversion.apply(holder)
        eager: Options = {**options, "compiled": "eager"}
        watch = Watch(model, **eager)
        try:
            with _no_optimizer_steps(), watch:
                watch._call(call)
        except _CannotRun:
            return None
        except Exception as error:
            first = watch.report.first
            if conversion.thrown_inside is None and (not first or first.evidence == "exception"):
                return None
            return NarrowRun(watch.report, as_utf8(cause_of(error)))
        return NarrowRun(watch.report, "")
    finally:
        conversion.state.restore()
        graphs.close()
        caches.restore()
