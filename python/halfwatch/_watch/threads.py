"""A watch follows its work into the threads that it starts, and through pools and queues."""

import asyncio
import concurrent.futures.thread
import contextlib
import functools
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

from .. import _C
from .._torch_private.patch import Patch

Wrapped = Callable[..., Any]


class Handover:
    """The watches and module paths of the thread that makes it."""

    def __init__(self) -> None:
        self.watches = _C.hand_over()
        self._paths = _C.ModulePaths.opened() if self.watches else []

    def take(self) -> contextlib.ExitStack:
        """Joins them on this thread, until the result is closed."""
        taken = contextlib.ExitStack()
        if self.watches:
            taken.callback(self.watches.take_over().close)
        for paths in self._paths:
            if paths.open():
                taken.callback(paths.leave)
        return taken


class _Thread(threading.local):
    def __init__(self) -> None:
        self.inherited = contextlib.ExitStack()  # from the thread that started it
        self.queued: list[tuple[_C.Handed, contextlib.ExitStack]] = []  # from those that feed it
        self.ops = 0  # when it last took an item


class Process:
    """What a watch of the whole process has to know."""

    watched = False
    failed_threads = 0


_this_thread = _Thread()
_in_queues: dict[tuple[int, int], Handover] = {}  # by the ids of the queue and the item


def _followed_start(original: Wrapped) -> Wrapped:
    def start(thread: threading.Thread) -> None:
        handover = Handover()
        if not handover.watches or thread.ident is not None:
            original(thread)
            return
        own_run = thread.run

        def run() -> None:
            del vars(thread)["run"]  # a cycle, which would keep the thread's objects alive
            _this_thread.inherited = handover.take()
            try:
                own_run()
            except Exception:
                Process.failed_threads += 1
                raise
            finally:
                _leave_queues(everything=True)
                _this_thread.inherited.close()

        vars(thread)["run"] = run
        original(thread)

    return start


def _run_task(handover: Handover, fn: Wrapped, /, *args: Any, **kwargs: Any) -> Any:
    if not Process.watched:  # a pool's thread serves whoever gives it a task
        _this_thread.inherited.close()
    with handover.take():
        return fn(*args, **kwargs)


def thread_task(fn: Wrapped) -> Wrapped:
    """`fn`, to be run on a pool's thread under this thread's watches."""
    return functools.partial(_run_task, Handover(), fn)


def _followed_submit(original: Wrapped) -> Wrapped:
    def submit(pool: Any, fn: Wrapped, /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, thread_task(fn), *args, **kwargs)

    return submit


def _followed_callback(original: Wrapped) -> Wrapped:
    def add_done_callback(self: Any, fn: Wrapped) -> None:
        handover = Handover()

        def call(future: Any) -> None:
            with handover.take():
                fn(future)

        original(self, call if handover.watches else fn)

    return add_done_callback


def _followed_coroutine(original: Wrapped) -> Wrapped:
    def run_coroutine_threadsafe(coro: Any, loop: Any) -> Any:
        handover = Handover()

        async def run() -> Any:
            with handover.take():
                return await coro

        return original(run() if handover.watches and asyncio.iscoroutine(coro) else coro, loop)

    return run_coroutine_threadsafe


def _followed_put(original: Wrapped) -> Wrapped:
    def put(self: Any, item: Any) -> None:
        original(self, item)
        if _C.hook_active():
            _in_queues[id(self), id(item)] = Handover()

    return put


def _leave_queues(everything: bool) -> None:
    queued = _this_thread.queued
    for entry in reversed(queued.copy()):
        if everything or not entry[0].is_open():
            queued.remove(entry)
            entry[1].close()


def _followed_take(original: Wrapped) -> Wrapped:
    def take(self: Any) -> Any:
        item, thread = original(self), _this_thread
        if thread.queued:
            # A worker that has run ops, and would wait for ever, is done with its earlier items.
            # Any other may be filling a batch.
            get = sys._getframe(1).f_locals
            waits = get.get("block", False) and get.get("timeout") is None
            _leave_queues(everything=waits and thread.ops != _C.ops_on_this_thread())
        handover = _in_queues.pop((id(self), id(item)), None)
        if handover and handover.watches and handover.watches.is_new_here():
            thread.queued.append((handover.watches, handover.take()))
        thread.ops = _C.ops_on_this_thread()
        return item

    return take


def _install(patch: Patch) -> None:
    patch.undo.append(_in_queues.clear)
    patch.wrap(threading.Thread, "start", _followed_start)
    patch.wrap(concurrent.futures.thread.ThreadPoolExecutor, "submit", _followed_submit)
    patch.wrap(concurrent.futures.Future, "add_done_callback", _followed_callback)
    patch.wrap(asyncio, "run_coroutine_threadsafe", _followed_coroutine)
    # These two run under the queue's lock, also in a get() that began before the watch.
    for kind in (queue.Queue, queue.LifoQueue, queue.PriorityQueue):
        patch.wrap(kind, "_put", _followed_put)
        patch.wrap(kind, "_get", _followed_take)


following_threads = Patch(_install)
