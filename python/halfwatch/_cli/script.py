"""Runs a script or a module as the interpreter would, under a watch of the whole process."""

import atexit
import os
import runpy
import sys
import threading
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import _C
from .._watch.process import Exit, ProcessWatch
from .._watch.threads import Process


def _compile(path: Path) -> types.CodeType:
    try:
        return compile(path.read_bytes(), str(path), "exec")
    except OSError as error:
        raise _C.Error(f"{path}: cannot read it: {error.strerror}") from None
    except (SyntaxError, ValueError) as error:
        if path.suffix == ".py":
            raise _C.Error(f"{path}: {error}") from None
        raise _C.Error(
            f"{path}: it is neither Python nor a .pt2 program; for TorchScript use: halfwatch run"
        ) from None


def _new_main() -> dict[str, Any]:
    """Unlike runpy's, this module stays, for the threads that outlast the program's last line."""
    sys.modules["__main__"] = types.ModuleType("__main__")
    return vars(sys.modules["__main__"])


def script(path: Path, args: list[str]) -> Callable[[], object]:
    code = _compile(path)
    sys.argv = [str(path), *args]
    sys.path[0] = str(path.resolve().parent)
    return lambda: exec(code, _new_main_for(path))


def _new_main_for(path: Path) -> dict[str, Any]:
    names = _new_main()
    names.update(__file__=str(path.absolute()), __cached__=None)
    return names


def module(name: str, args: list[str]) -> Callable[[], object]:
    sys.argv = ["-m", *args]

    def run() -> None:
        _new_main()
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]  # as python -m does

    return run


def _completes(call: Callable[[], object], process: int) -> bool:
    try:
        call()
    except BaseException as stop:
        if os.getpid() != process:
            raise  # a forked child ends as it would unwatched
        if not isinstance(stop, SystemExit):
            traceback.print_exc()
            return False
        if stop.code not in (None, 0):
            print(f"halfwatch: the script exited with: {stop.code}", file=sys.stderr)
            return False
    if os.getpid() != process:
        sys.exit()
    return True


def watch_program(
    program: Callable[[], object], options: dict[str, Any], present: Callable[[_C.Report], int]
) -> bool:
    """Returns whether it completed. `present` gets the report however the process ends, and
    returns the exit status. This process's main thread ends with the program.
    """

    def deliver(report: _C.Report) -> None:
        Exit.status = present(report)

    process = os.getpid()
    running = ProcessWatch(options, deliver, whole_program=True)
    running.attach_for_good()
    # The interpreter's own last steps follow. Plain joins would hang on the idle workers of a pool,
    # and on threads that wait for the main one.
    steps = (program, threading._shutdown, atexit._run_exitfuncs)  # type: ignore[attr-defined]
    completed = [_completes(step, process) for step in steps]
    running.end()
    return all(completed) and not Process.failed_threads
