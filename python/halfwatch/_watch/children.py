"""A watch follows its work into Python processes, which leave their reports in a folder.

This is the parent's side; process.py has the child's. src/exec/protocol.h names the files.
"""

import concurrent.futures.process
import contextlib
import multiprocessing.pool
import multiprocessing.popen_fork
import multiprocessing.process
import multiprocessing.queues
import os
import pickle
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .. import _C
from .._torch_private.patch import Patch
from .threads import Wrapped, thread_task

VARIABLE = "HALFWATCH_FOLLOW"  # the folders
OPTIONS_FILE = "options.pickle"
END = ".end"  # "all.end" or "<pid>.end" asks for a report
_STARTUP = str(Path(__file__).with_name("startup"))
_LONGEST_WAIT_SECONDS = 30
_LONGEST_WAIT_TO_KILL_SECONDS = 2


def _is_running(mark: Path) -> bool:
    try:
        status = Path("/proc", mark.name.partition("-")[0], "stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b")")[2].split()[0] not in (b"Z", b"X")


def _await_reports(folder: Path, pid: int | None = None) -> None:
    (folder / f"{pid or 'all'}{END}").touch()
    deadline = time.monotonic() + (_LONGEST_WAIT_TO_KILL_SECONDS if pid else _LONGEST_WAIT_SECONDS)
    for mark in folder.glob(f"{pid or '*'}-*.running"):
        report = mark.with_suffix(".json")
        while not report.exists() and _is_running(mark) and time.monotonic() < deadline:
            time.sleep(0.005)


class Children:
    """The processes of one watch. Those of a watch that is itself a child's share its folder."""

    def __init__(
        self, options: Mapping[str, Any], whole_program: bool, shared: Path | None = None
    ) -> None:
        self._options, self._whole_program = options, whole_program
        self._folders = [shared] if shared else []
        self._owner = None if shared else os.getpid()

    def folder(self) -> Path:
        if not self._folders:
            plain = {name: self._options.get(name) for name, _, _ in _C.OPTIONS if name != "rank"}
            plain["compiled"] = self._options.get("compiled")
            if plain["capture_dir"]:
                plain["capture_dir"] = os.path.abspath(plain["capture_dir"])
            folder = Path(tempfile.mkdtemp(prefix="halfwatch-"))
            (folder / OPTIONS_FILE).write_bytes(pickle.dumps((plain, self._whole_program)))
            self._folders.append(folder)  # of two threads that race, the first wins
        return self._folders[0]

    def _owned(self) -> list[Path]:
        return self._folders if self._owner == os.getpid() else []

    def add_to(self, own: _C.Report) -> _C.Report:
        """Ends the children's watches, and returns one report for all."""
        if not self._owned():
            return own
        _await_reports(self._folders[0])
        return _C.with_children(own, self._folders[0])

    def close(self) -> None:
        while self._owned():
            shutil.rmtree(self._folders[-1], ignore_errors=True)
            del self._folders[-1:]


of_running_watches: dict[Children, _C.Watch] = {}


def folders_to_report_to() -> list[str]:
    """Those of the watches that this thread is under."""
    folders = []
    for children, watch in tuple(of_running_watches.items()):
        try:
            if watch.hears_this_thread():
                folders.append(str(children.folder()))
        except OSError as error:
            with contextlib.suppress(_C.Error):
                watch.unobserved("process", f"there is no folder for its report: {error}")
    return folders


def environment_for(folders: list[str], base: Mapping[Any, Any]) -> dict[str, str]:
    """With it, a Python process that imports torch starts a watch for each folder."""
    environment = {os.fsdecode(name): os.fsdecode(value) for name, value in base.items()}
    paths = environment.get("PYTHONPATH", "").split(os.pathsep)
    if folders and _STARTUP not in paths:
        environment["PYTHONPATH"] = os.pathsep.join([_STARTUP, *filter(None, paths)])
    return environment | {VARIABLE: os.pathsep.join(folders)}


class _Starting(threading.local):
    a_program = False  # a fork now is only a step on the way to exec


starting = _Starting()


def _followed_popen(original: Wrapped) -> Wrapped:
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        folders = folders_to_report_to()
        if (folders or VARIABLE in os.environ) and len(args) <= 10:  # the eleventh is env
            given = kwargs.get("env")
            kwargs["env"] = environment_for(folders, os.environ if given is None else given)
        starting.a_program = True
        try:
            original(self, *args, **kwargs)
        finally:
            starting.a_program = False

    return init


class Joined:
    """How a child joins. process.py sets these, since it needs a whole Watch."""

    for_good: Callable[[list[str]], None]
    for_an_item: Callable[[list[str]], None]
    for_a_task: Callable[[list[str]], contextlib.AbstractContextManager[Any]]


def _join(folders: list[str]) -> None:
    Joined.for_good(folders)


class _WhenUnpickled:
    """It is unpickled as what that call returns."""

    def __init__(self, fn: Wrapped, *args: object) -> None:
        self._call = fn, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _receive(folders: list[str], item: object) -> object:
    own = {str(folder) for children in tuple(of_running_watches) for folder in children._owned()}
    Joined.for_an_item([folder for folder in folders if folder not in own])
    return item


def _followed_put(original: Wrapped) -> Wrapped:
    def put(self: Any, obj: object, *args: Any, **kwargs: Any) -> None:
        # An executor's tasks are followed already, and its queue looks into them.
        folders = folders_to_report_to() if type(self) is multiprocessing.queues.Queue else []
        original(self, _WhenUnpickled(_receive, folders, obj) if folders else obj, *args, **kwargs)

    return put


def _followed_process(original: Wrapped) -> Wrapped:
    def start(process: Any) -> None:
        if folders := folders_to_report_to():
            vars(process)["_halfwatch"] = _WhenUnpickled(_join, folders)
        try:
            original(process)
        finally:
            vars(process).pop("_halfwatch", None)

    return start


def _after_its_report(original: Wrapped) -> Wrapped:
    """A DataLoader's worker answers SIGTERM with _exit, and nothing answers SIGKILL."""

    def stop(process: Any) -> None:
        for children in tuple(of_running_watches):
            with contextlib.suppress(OSError):
                if children._folders:
                    _await_reports(children._folders[0], process.pid)
        original(process)

    return stop


class _ProcessTask:
    def __init__(self, folders: list[str], fn: Wrapped) -> None:
        self._folders, self._fn = folders, fn

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with Joined.for_a_task(self._folders):
            return self._fn(*args, **kwargs)


def _task_for(pool: Any, fn: Wrapped) -> Wrapped:
    if isinstance(pool, multiprocessing.pool.ThreadPool):
        return thread_task(fn)
    folders = folders_to_report_to()
    return _ProcessTask(folders, fn) if folders else fn


def _followed_pool(original: Wrapped) -> Wrapped:
    def hand_out(self: Any, func: Wrapped, *args: Any, **kwargs: Any) -> Any:
        return original(self, _task_for(self, func), *args, **kwargs)

    return hand_out


def _followed_executor(original: Wrapped) -> Wrapped:
    def submit(pool: Any, fn: Wrapped, /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, _task_for(pool, fn), *args, **kwargs)

    return submit


def _install(patch: Patch) -> None:
    patch.wrap(subprocess.Popen, "__init__", _followed_popen)
    patch.wrap(multiprocessing.process.BaseProcess, "start", _followed_process)
    for name in ("terminate", "kill"):  # of every start method
        patch.wrap(multiprocessing.popen_fork.Popen, name, _after_its_report)
    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        patch.wrap(multiprocessing.pool.Pool, name, _followed_pool)
    for kind in concurrent.futures.Executor.__subclasses__():
        if kind.__name__ == "ProcessPoolExecutor":  # joblib has one of its own
            patch.wrap(kind, "submit", _followed_executor)
    patch.wrap(multiprocessing.queues.Queue, "put", _followed_put)


following_processes = Patch(_install)
