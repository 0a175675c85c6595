"""A watch over a whole process, which reports however that process ends: a script's, or a child's.

It lives on a thread of its own, since the main one may be in a call that no signal ends.
"""

import _thread
import atexit
import contextlib
import os
import pickle
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .. import _C
from .._torch_private.patch import Patch
from . import children
from .threads import Process, Wrapped
from .watch import DiscoveringWatch

_POLL_SECONDS = 0.02
_LONGEST_REPORT_SECONDS = 20
_FATAL = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_running: list["ProcessWatch"] = []
_termination: list[int] = []  # the ends of the pipe that SIGTERM writes to


class ProcessWatch:
    """Threads join it by `watch.attach()`. `deliver` gets the report once, on its own thread."""

    def __init__(
        self,
        options: dict[str, Any],
        deliver: Callable[[_C.Report], None],
        whole_program: bool,
        folder: Path | None = None,
    ) -> None:
        self.folder, self.ending, self.was_asked = folder, False, False
        self._deliver, self._announce = deliver, whole_program
        self.watch = DiscoveringWatch(**options, callback=self._on_finding)
        self.watch._children = children.Children(options, whole_program, folder)
        self._attached = contextlib.ExitStack()
        self._failure: BaseException | None = None
        self._started, self._ended = threading.Event(), threading.Event()
        if not _termination:
            _termination.extend(os.pipe())
        _C.announce_termination(_termination[1])
        _running.append(self)
        _exits.enter(self)
        try:
            _thread.start_new_thread(self._live, ())
        except RuntimeError:
            _running.remove(self)
            raise
        self._started.wait()
        if self._failure:
            raise self._failure

    def attach_for_good(self) -> None:
        """This thread, and through the environment the programs that it starts in any way."""
        self._attached.enter_context(self.watch.attach())
        Process.watched = True
        os.environ.update(children.environment_for(children.folders_to_report_to(), os.environ))

    def end(self, timeout: float | None = None) -> None:
        self.ending = True
        self._ended.wait(timeout)
        if self._failure:
            raise self._failure

    def _on_finding(self, finding: _C.Finding) -> None:
        """A long job must not keep its first finding to itself."""
        if self._announce and not self.ending:
            self._announce = False
            head, *rest = str(finding).splitlines()
            lines = [line for line in rest if line.split()[:1] in (["run"], ["at"], ["fix"])]
            head = head.replace("halfwatch:", "halfwatch, so far:", 1)
            with contextlib.suppress(OSError):
                os.write(2, "\n".join([head, *lines, ""]).encode())

    def _is_asked(self) -> bool:
        folder = self.folder
        self.was_asked = folder is not None and (folder / f"all{children.END}").exists()
        return folder is not None and (
            self.was_asked
            or (folder / f"{os.getpid()}{children.END}").exists()
            or not folder.exists()
        )

    def _wait_for_the_end(self) -> None:
        waiting = select.poll()
        waiting.register(_termination[0], select.POLLIN)
        while not self.ending and not self._is_asked():
            # The program may have put the default action back, after a handler of its own.
            _C.announce_termination(_termination[1])
            events = dict(waiting.poll(1000 * _POLL_SECONDS))
            if events.get(_termination[0]) == select.POLLIN:
                _C.take_time_to_report()
                break
            if events:  # the program has closed all its files
                waiting.unregister(_termination[0])
        if not self.ending:
            self.watch._running().cut_short()
        self.ending = True

    def _live(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with self.watch:
                self._started.set()
                self._wait_for_the_end()
            self._deliver(self.watch.report)
        except BaseException as error:
            self._failure = error
        finally:
            _running.remove(self)
            _exits.leave(self)
            if not _running and _C.stop_announcing_termination():
                os.kill(os.getpid(), signal.SIGTERM)
            self._started.set()
            self._ended.set()


def _end_all(as_a_child: bool = False) -> None:
    """The process is on its way out, and nothing may stop that."""
    for running in _running.copy():
        if running.folder is not None or not as_a_child:
            with contextlib.suppress(Exception):
                running.end(_LONGEST_REPORT_SECONDS)


def _reporting_exit(original: Wrapped) -> Wrapped:
    def exit_(status: int) -> Any:
        _end_all()
        return original(status or Exit.status)

    return exit_


def _reporting_exec(original: Wrapped) -> Wrapped:
    def exec_(path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, int) or os.access(path, os.X_OK):  # execvp tries each folder
            for running in _running.copy():
                if running.folder is None:
                    running.watch.unobserved("exec", "the script put a program in its own place")
            _end_all()
        return original(path, *args, **kwargs)

    return exec_


def _before_a_fatal(number: int) -> None:
    """A handler often ends by sending its signal again, with the default action."""
    if number == signal.SIGKILL or (
        number in _FATAL and signal.getsignal(number) == signal.SIG_DFL
    ):
        for running in _running.copy():
            with contextlib.suppress(_C.Error):
                running.watch._running().cut_short()
        _end_all()


def _reporting_kill(original: Wrapped) -> Wrapped:
    def kill(process: int, number: int, /) -> Any:
        if process == os.getpid():
            _before_a_fatal(number)
        return original(process, number)

    return kill


def _reporting_raise(original: Wrapped) -> Wrapped:
    def raise_signal(number: int, /) -> Any:
        _before_a_fatal(number)
        return original(number)

    return raise_signal


class Exit:
    status = 0  # for os._exit(0), once a script's report has been given


def _install(patch: Patch) -> None:
    patch.wrap(os, "_exit", _reporting_exit)
    patch.wrap(os, "kill", _reporting_kill)
    patch.wrap(signal, "raise_signal", _reporting_raise)
    for name in ("execv", "execve"):
        patch.wrap(os, name, _reporting_exec)


_exits = Patch(_install)


def _watch_for(folder: Path) -> ProcessWatch | None:
    """None if the parent's watch has ended."""
    if known := next((running for running in _running if running.folder == folder), None):
        return None if known.ending else known
    stem = folder / f"{os.getpid()}-{time.monotonic_ns()}"

    def deliver(report: _C.Report) -> None:
        waits_for_work = any("multiprocessing.forkserver" in word for word in sys.orig_argv)
        if whole_program and started.was_asked and report.counts.observed and not waits_for_work:
            stem.with_suffix(".refused").write_text("a child was still running at the script's end")
        report.save(stem.with_suffix(".json"))

    try:
        if (folder / f"all{children.END}").exists():
            return None
        options, whole_program = pickle.loads((folder / children.OPTIONS_FILE).read_bytes())
        stem.with_suffix(".running").write_text(f"process {os.getpid()}")
    except OSError:
        return None
    atexit.unregister(_end_children)
    atexit.register(_end_children)
    started = ProcessWatch(options, deliver, whole_program, folder)
    return started


def _end_children() -> None:
    _end_all(as_a_child=True)


def join(folders: list[str]) -> None:
    for folder in folders:
        running = _watch_for(Path(folder))
        with contextlib.suppress(_C.Error):  # it has just ended
            if running and not running.watch._running().hears_this_thread():
                running.attach_for_good()
                if threading.current_thread() is not threading.main_thread():
                    running.watch.unobserved("process", "only one of its threads was watched")


@contextlib.contextmanager
def _joined_for_a_task(folders: list[str]) -> Iterator[None]:
    with contextlib.ExitStack() as attached:
        for folder in folders:
            with contextlib.suppress(_C.Error):  # it has just ended
                if running := _watch_for(Path(folder)):
                    attached.enter_context(running.watch.attach())
        yield


def _join_for_an_item(folders: list[str]) -> None:
    """The thread that has read it stays until the watch ends."""
    joined = _this_thread.joined
    for running in [running for running in reversed(joined) if running.ending]:
        joined.pop(running).close()
    for folder in folders:
        with contextlib.suppress(_C.Error):  # it has just ended
            found = _watch_for(Path(folder))
            if found and not found.watch._running().hears_this_thread():
                joined.setdefault(found, contextlib.ExitStack()).enter_context(found.watch.attach())


def join_the_parents_watches() -> None:
    join([folder for folder in os.environ.get(children.VARIABLE, "").split(os.pathsep) if folder])


class _Thread(threading.local):
    def __init__(self) -> None:
        self.forking_under: list[str] = []
        self.joined: dict[ProcessWatch, contextlib.ExitStack] = {}


_this_thread = _Thread()


def _before_fork() -> None:
    _this_thread.forking_under = (
        [] if children.starting.a_program else children.folders_to_report_to()
    )


def _in_forked_child() -> None:
    children.of_running_watches.clear()
    _running.clear()
    _C.stop_announcing_termination()
    while _termination:
        with contextlib.suppress(OSError):
            os.close(_termination.pop())
    join(_this_thread.forking_under)


children.Joined.for_good, children.Joined.for_a_task = join, _joined_for_a_task
children.Joined.for_an_item = _join_for_an_item
os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
