"""A server's requests."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar, overload

from typing_extensions import Unpack

from .. import _C
from .models import as_module
from .options import Options
from .sampling import Sampling
from .watch import Watch, add_diagnosis

T = TypeVar("T")


class Monitor:
    """Scans the result of each of a server's requests, watches one in `sample_every`, and adds up
    what it sees in bounded memory. Any thread or asyncio task may use it.

    After a result with NaN or Inf, or of all zeros, it watches the next 100 requests. With `rerun`,
    it calls the function of such a request once more under a watch, for at most one request in ten.
    A fault that repeats gives one callback and one capture.
    """

    def __init__(
        self,
        model: object = None,
        sample_every: int = 1,
        rerun: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._model = as_module(model)
        self._sampling = Sampling(sample_every, rerun, dict(options))

    @overload
    def run(  # type: ignore[overload-overlap]
        self, label: object, fn: Callable[[], Awaitable[T]]
    ) -> Coroutine[Any, Any, tuple[T, _C.Report | None]]: ...

    @overload
    def run(self, label: object, fn: Callable[[], T]) -> tuple[T, _C.Report | None]: ...

    def run(self, label: object, fn: Callable[[], Any]) -> Any:
        """Serves one request, and returns the result of its first call and its report.

        The report is None if the request was not sampled and its result is sound. If `fn` is a
        coroutine function or returns a coroutine, await this call.
        """
        request = _Request(self, str(label))
        if inspect.iscoroutinefunction(fn):
            return request.serve_async(fn, None)
        output = request.call(fn)
        if inspect.isawaitable(output):
            return request.serve_async(fn, output)
        if request.wants_rerun(output):
            with contextlib.suppress(Exception):
                request.look_at(request.call(fn))
        return output, request.close()

    @property
    def report(self) -> _C.Report:
        """The findings and sites of all watched requests so far, and the bad results that no
        finding explains. It is not ok while there is one.
        """
        return self._sampling.sampler.report()

    @property
    def counters(self) -> _C.Counters:
        """The counts that a dashboard shows."""
        return self._sampling.sampler.counters()

    def set_enabled(self, enabled: bool) -> None:
        """Switches watching and scanning off or on. Watches that have begun go on."""
        self._sampling.sampler.set_enabled(enabled)

    def set_sample_every(self, sample_every: int) -> None:
        """Changes how many requests there are to each watched one."""
        self._sampling.sampler.set_sample_every(sample_every)


class _Request:
    def __init__(self, monitor: Monitor, label: str) -> None:
        self._model, self._sampling, self._label = monitor._model, monitor._sampling, label
        self._watched = self._sampling.sampler.admit()
        self._attempts: list[_C.Attempt] = []
        self._reports: list[_C.Report] = []  # of this attempt: its call, and what that returned

    def call(self, fn: Callable[[], T]) -> T:
        if not self._watched and not _C.hook_active():
            return fn()
        with self._running() as watch:
            return watch._call(fn) if watch else fn()

    async def _await(self, fn: Callable[[], Awaitable[T]], begun: Awaitable[T] | None) -> T:
        with self._running() as watch:
            output = await (fn() if begun is None else begun)
            return watch._call(lambda: output) if watch else output

    async def serve_async(
        self, fn: Callable[[], Awaitable[T]], begun: Awaitable[T] | None
    ) -> tuple[T, _C.Report | None]:
        output = await self._await(fn, begun)
        if self.wants_rerun(output):
            try:
                with contextlib.suppress(Exception):
                    self.look_at(await self._await(fn, None))
            except BaseException:  # cancelled
                self.close()
                raise
        return output, self.close()

    @contextlib.contextmanager
    def _running(self) -> Iterator[Watch | None]:
        # Else a watch that waits on this thread would hear the other requests' tasks.
        with (
            contextlib.closing(_C.enter_apart()),
            self._watching() if self._watched else contextlib.nullcontext() as watch,
        ):
            yield watch

    @contextlib.contextmanager
    def _watching(self) -> Iterator[Watch]:
        # The caller gets the first result, whatever happens in a rerun.
        quietly = {"on_finding": "record"} if self._attempts else {}
        watch = self._sampling.watch(self._model, label=self._label, **quietly)
        try:
            try:
                with watch:
                    yield watch
            finally:
                self._reports += filter(None, [watch._report])
        except BaseException as error:
            self._attempts.append(_C.Attempt.cut_short(self._take_report()))
            if len(self._attempts) == 1 and (report := self.close()):
                add_diagnosis(error, report)
            raise

    def _take_report(self) -> _C.Report | None:
        reports, self._reports = self._reports, []
        busy = [report for report in reports if report.counts.ops or report.unobserved]
        return _C.merge(busy) if len(busy) > 1 else next(iter(busy or reports), None)

    def look_at(self, output: object) -> None:
        self._attempts.append(self._sampling.look_at(output, self._take_report()))

    def wants_rerun(self, output: object) -> bool:
        self.look_at(output)
        self._watched = self._sampling.sampler.grant_rerun(self._attempts[0])
        return self._watched

    def close(self) -> _C.Report | None:
        return self._sampling.close(self._label, *self._attempts)
