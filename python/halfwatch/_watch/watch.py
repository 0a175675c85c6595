"""Watches and scopes as context managers."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

import torch
from typing_extensions import Unpack

from .. import _C
from .._base.text import as_utf8
from .._torch_private.frames import eagerly
from .._torch_private.patches import running_watches
from .children import Children, following_processes, of_running_watches
from .models import as_module, modules_of, tensors_in
from .names import Patched
from .options import FindingError, Options, make_options
from .steps import Steps, following_optimizers, running_steps

T = TypeVar("T")


ELSEWHERE = (
    "it ran on a thread to which the watch could not follow its work; on that thread, use: "
    "with watch.attach()"
)
STREAM = "it is a stream, whose work goes on after the watch; read it to its end in the function"


class Watch:
    """Watches the tensor ops of a `with` block, and of the threads and processes that it hands work
    to. The model, a module or anything that holds modules, gives them their module paths.
    """

    _discover = False
    _sampler: _C.Sampler | None = None

    @eagerly
    def __init__(self, model: object = None, **options: Unpack[Options]) -> None:
        self._model = as_module(model)
        self._options = make_options(self._model, options)
        self._eagerly = options.get("compiled") == "eager"
        self._children = Children(options, whole_program=False)
        self._patches: list[Patched] = []
        self._watch: _C.Watch | None = None
        self._report: _C.Report | None = None
        self._ran_elsewhere = self._handed_elsewhere = self._entered_twice = False

    @_C.entering
    @eagerly
    def __enter__(self) -> "Watch":
        self._entered_twice = self._watch is not None
        if self._entered_twice:
            raise _C.Error("this watch is already running")
        self._report, self._ran_elsewhere, self._handed_elsewhere = None, False, False
        self._patch(Patched(self._model, self._discover, self._elsewhere, self._eagerly))
        following_processes.enter(self)
        self._watch = of_running_watches[self._children] = _C.Watch(self._options)
        running_watches.add(self._watch)
        running_steps[self] = Steps(self._watch)
        following_optimizers.enter(self)
        if self._sampler is not None:
            self._sampler.adopt(self._watch)
        return self

    @_C.leaving
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        running = self._running()
        if kind is not None:
            running.cut_short()
        # If it ran here too, that was another request, unless it was given this one's tensors.
        ran_here = any(patches.paths.called for patches in self._patches)
        if self._handed_elsewhere or (self._ran_elsewhere and not ran_here):
            running.unobserved("model", ELSEWHERE)
        try:
            self._finish(running)
        except Exception:
            if kind is None:  # the block's own exception goes before a reaction to a finding
                raise

    def _finish(self, running: _C.Watch) -> None:
        try:
            running.finish()
        finally:
            own = running.finish()
            self._report = self._children.add_to(own)
        if self._report is not own and (react := self._options.callback):
            known = {(one.kind, one.op, one.scope, one.rank) for one in own.findings}
            for one in self._report.findings:
                if (one.kind, one.op, one.scope, one.rank) not in known:
                    react(one)

    def _close(self) -> None:
        """Undoes as much as was done."""
        if self._entered_twice:
            self._entered_twice = False
            return
        if running := self._watch:
            with contextlib.suppress(Exception):
                running.finish()
            running_watches.discard(running)
        of_running_watches.pop(self._children, None)
        running_steps.pop(self, None)
        self._watch = None
        self._children.close()
        following_optimizers.leave(self)
        following_processes.leave(self)
        for patches in reversed(self._patches):
            patches._close()
        self._patches.clear()

    def _patch(self, patches: Patched) -> None:
        self._patches.append(patches)
        patches.__enter__()

    @property
    def report(self) -> _C.Report:
        """The verdict, once the block has ended, by an exception or not."""
        if self._report is None:
            raise _C.Error("the report is there only after the with block has ended")
        return self._report

    def step(self) -> None:
        """Ends a step of a training run. Until this is first called, an optimizer's step does."""
        self._running()
        running_steps[self].end()

    def _count_from(self, step: int) -> None:
        running_steps[self].go_to(step)

    def record(self, name: str, tensor: torch.Tensor) -> None:
        """Checks a tensor that no watched op wrote, such as another runtime's output."""
        self._running().record(as_utf8(name), tensor)

    def name_modules(self, model: object) -> None:
        """Takes module paths from `model` from here on. Call it on the watch's own thread."""
        module = as_module(model)
        self._running().name_modules(modules_of(module))
        self._patch(Patched(module, elsewhere=self._elsewhere))
        self._model = module

    def unobserved(self, name: str, reason: str) -> None:
        """Declares work that bypasses the dispatcher, so that the report is not ok."""
        self._running().unobserved(as_utf8(name), as_utf8(reason))

    def _elsewhere(self, operands: list[torch.Tensor]) -> None:
        if (running := self._watch) and not running.hears_this_thread():
            self._ran_elsewhere = True
            self._handed_elsewhere |= any(map(running.has_written, operands))

    def _call(self, fn: Callable[[], T]) -> T:
        output = fn()
        if isinstance(output, Iterator | AsyncIterator):
            self.unobserved("result", STREAM)
        self._running().mark_results(tensors_in(output))
        return output

    @contextlib.contextmanager
    def attach(self) -> Iterator[None]:
        """Adds the ops of the current thread, which is not the watch's own."""
        with contextlib.ExitStack() as attached:
            attached.callback(_C.Attach(self._running()).close)
            for patches in tuple(self._patches):
                if patches.paths.open():
                    attached.callback(patches.paths.leave)
            yield

    def _running(self) -> _C.Watch:
        if self._watch is None:
            raise _C.Error("this watch is not running")
        return self._watch


class DiscoveringWatch(Watch):
    """For code that cannot pass its model in: any module that is called gets named."""

    _discover = True


@eagerly
def watch(model: object = None, **options: Unpack[Options]) -> Watch:
    """Makes a Watch: `with halfwatch.watch(model) as watch: ...`, and then `watch.report`."""
    return Watch(model, **options)


@eagerly
def run(
    fn: Callable[[], T], model: object = None, **options: Unpack[Options]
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

    @_C.leaving
    def __exit__(self, *_: object) -> None:
        self._open.pop().close()

    def _close(self) -> None:
        """Nothing is left to undo: a scope that is dropped ends by itself."""
