"""Watches and scopes as context managers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from typing_extensions import Unpack

from . import _C
from ._names import Patched
from ._options import FindingError, Options, as_utf8, make_options, modules_of, tensors_in
from ._patches import eagerly

T = TypeVar("T")


class Watch:
    """Watches the tensor ops of a `with` block. The model gives them their module paths."""

    _discover = False

    @eagerly
    def __init__(self, model: torch.nn.Module | None = None, **options: Unpack[Options]) -> None:
        self._model = model
        self._options = make_options(model, options)
        self._eagerly = options.get("compiled") == "eager"
        self._patches: list[Patched] = []
        self._watch: _C.Watch | None = None
        self._report: _C.Report | None = None

    @eagerly
    def __enter__(self) -> "Watch":
        if self._watch is not None:
            raise _C.Error("this watch is already running")
        self._patch(Patched(self._model, self._discover, self._warn, self._eagerly))
        try:
            self._watch, self._report = _C.Watch(self._options), None
        except BaseException:
            self._unpatch()
            raise
        return self

    @_C.despite_signals
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        running, self._watch = self._running(), None
        try:
            self._report = running.finish()
        except BaseException as error:
            self._report = running.finish()
            # The block's own exception goes before a reaction to a finding.
            if kind is None or not isinstance(error, Exception):
                raise
        finally:
            self._unpatch()

    def _patch(self, patches: Patched) -> None:
        patches.__enter__()
        self._patches.append(patches)

    def _unpatch(self) -> None:
        while self._patches:
            self._patches.pop().__exit__()

    @property
    def report(self) -> _C.Report:
        """The verdict, once the block has ended, by an exception or not."""
        if self._report is None:
            raise _C.Error("the report is there only after the with block has ended")
        return self._report

    def record(self, name: str, tensor: torch.Tensor) -> None:
        """Checks a tensor that no watched op wrote, such as another runtime's output."""
        self._running().record(as_utf8(name), tensor)

    def name_modules(self, model: torch.nn.Module) -> None:
        """Takes module paths from `model` from here on. Call it on the watch's own thread."""
        self._running().name_modules(modules_of(model))
        self._patch(Patched(model, warn=self._warn))
        self._model = model

    def unobserved(self, name: str, reason: str) -> None:
        """Declares work that bypasses the dispatcher, so that the report is not ok."""
        self._running().unobserved(as_utf8(name), as_utf8(reason))

    def _warn(self, warning: str) -> None:
        if running := self._watch:
            running.warn(warning)

    def _call(self, fn: Callable[[], T]) -> T:
        output = fn()
        self._running().mark_results(tensors_in(output))
        return output

    @contextlib.contextmanager
    def attach(self) -> Iterator[None]:
        """Adds the ops of the current thread, which is not the watch's own."""
        with Patched(self._model, self._discover), contextlib.closing(_C.Attach(self._running())):
            yield

    def _running(self) -> _C.Watch:
        if self._watch is None:
            raise _C.Error("this watch is not running")
        return self._watch


class DiscoveringWatch(Watch):
    """For code that cannot pass its model in: any module that is called gets named."""

    _discover = True


@eagerly
def watch(model: torch.nn.Module | None = None, **options: Unpack[Options]) -> Watch:
    """Makes a Watch: `with halfwatch.watch(model) as watch: ...`, and then `watch.report`."""
    return Watch(model, **options)


@eagerly
def run(
    fn: Callable[[], T], model: torch.nn.Module | None = None, **options: Unpack[Options]
) -> tuple[T, _C.Report]:
    """Calls `fn` under a watch. A fault in what it returns counts, whatever else has read it."""
    running = Watch(model, **options)
    try:
        with running:
            output = running._call(fn)
    except BaseException as error:
        if running._report is not None:
            _C.set_last_report(running._report)
            add_diagnosis(error, running._report)
        raise
    return output, running.report


def add_diagnosis(error: BaseException, report: _C.Report) -> None:
    """A NaN usually ends in an exception of its own, far from where it began."""
    if (report.first or report.unobserved) and not isinstance(error, FindingError):
        # What add_note does, which Python 3.10 lacks.
        vars(error).setdefault("__notes__", []).append(str(report).rstrip())


class Scope:
    """Names the ops of a `with` block. Nested scopes join with a dot."""

    def __init__(self, name: str) -> None:
        self._name = as_utf8(name)
        self._open: list[_C.Scope] = []

    def __enter__(self) -> None:
        self._open.append(_C.Scope(self._name))

    @_C.despite_signals
    def __exit__(self, *_: object) -> None:
        self._open.pop().close()
