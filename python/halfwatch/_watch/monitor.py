"""A server's requests."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar, overload

from typing_extensions import Unpack

from .. import _C
from .._base.text import as_utf8, cause_of
from .models import as_module
from .options import FindingError, Options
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
        coroutine function or returns a coroutine, await this call. An exception passes through,
        and is a bad result if it speaks of NaN or Inf.
        """
        request = _Request(self, str(label))
        if inspect.iscoroutinefunction(fn):
            return request.serve_async(fn, None)
        return request.serve(fn)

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

    def serve(self, fn: Callable[[], Any]) -> Any:
        try:
            output = self._call(fn)
        except BaseException as error:
            self._threw(error)
            self._explain(error, self._conclude(fn))
            raise
        if inspect.isawaitable(output):
            return self.serve_async(fn, output)
        self._returned(output)
        return output, self._conclude(fn)

    async def serve_async(
        self, fn: Callable[[], Awaitable[T]], begun: Awaitable[T] | None
    ) -> tuple[T, _C.Report | None]:
        try:
            output = await self._await(fn, begun)
        except BaseException as error:
            self._threw(error)
            self._explain(error, await self._conclude_async(fn))
            raise
        self._returned(output)
        return output, await self._conclude_async(fn)

    def _conclude(self, fn: Callable[[], object]) -> _C.Report | None:
        if self._may_rerun():
            with self._rerunning():
                self._returned(self._call(fn))
        return self._close()

    async def _conclude_async(self, fn: Callable[[], Awaitable[object]]) -> _C.Report | None:
        if self._may_rerun():
            with self._rerunning():
                self._returned(await self._await(fn, None))
        return self._close()

    def _may_rerun(self) -> bool:
        self._watched = self._sampling.sampler.grant_rerun(self._attempts[0])
        return self._watched

    @contextlib.contextmanager
    def _rerunning(self) -> Iterator[None]:
        """The caller gets the first result, whatever happens here."""
        try:
            yield
        except Exception as error:
            self._threw(error)
        except BaseException:  # interrupted or cancelled
            self._close()
            raise

    def _call(self, fn: Callable[[], T]) -> T:
        if not self._watched and not _C.hook_active():
            return fn()
        with self._running() as watch:
            return watch._call(fn) if watch else fn()

    async def _await(self, fn: Callable[[], Awaitable[T]], begun: Awaitable[T] | None) -> T:
        with self._running() as watch:
            output = await (fn() if begun is None else begun)
            return watch._call(lambda: output) if watch else output

    @contextlib.contextmanager
    def _running(self) -> Iterator[Watch | None]:
        # Else a watch that waits on this thread would hear the other requests' tasks.
        with contextlib.closing(_C.enter_apart()):
            if not self._watched:
                yield None
                return
            quietly = {"on_finding": "record"} if self._attempts else {}
            watch = self._sampling.watch(self._model, label=self._label, **quietly)
            try:
                with watch:
                    yield watch
            finally:
                self._reports += filter(None, [watch._report])

    def _take_report(self) -> _C.Report | None:
        reports, self._reports = self._reports, []
        busy = [report for report in reports if report.counts.ops or report.unobserved]
        return _C.merge(busy) if len(busy) > 1 else next(iter(busy or reports), None)

    def _returned(self, output: object) -> None:
        self._attempts.append(self._sampling.look_at(output, self._take_report()))

    def _threw(self, error: BaseException) -> None:
        message = "" if isinstance(error, FindingError) else as_utf8(cause_of(error))
        sampler = self._sampling.sampler
        self._attempts.append(sampler.look_at_exception(message, self._take_report()))

    @staticmethod
    def _explain(error: BaseException, report: _C.Report | None) -> None:
        if report is not None:
            add_diagnosis(error, report)

    def _close(self) -> _C.Report | None:
        return self._sampling.close(self._label, *self._attempts)
