"""Runs a script as the interpreter would, with all its threads under one watch."""

import contextlib
import os
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from . import _C
from ._watch import DiscoveringWatch, Watch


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


def _completes(call: Callable[[], object]) -> bool:
    try:
        call()
    except SystemExit as stop:
        if stop.code not in (None, 0):
            print(f"halfwatch: the script exited with: {stop.code}", file=sys.stderr)
            return False
    except (Exception, KeyboardInterrupt):
        traceback.print_exc()
        return False
    return True


@contextlib.contextmanager
def _attaching_threads(watch: Watch) -> Iterator[list[threading.Thread]]:
    """Attaches each thread that is started meanwhile. Yields those that die of an exception."""
    failed: list[threading.Thread] = []
    process = os.getpid()
    original_start = threading.Thread.start

    def start(thread: threading.Thread) -> None:
        own_run = thread.run

        def run() -> None:
            del vars(thread)["run"]  # a cycle, which would keep the thread's objects alive
            with contextlib.ExitStack() as attached:
                with contextlib.suppress(_C.Error):  # the watch may be over by now
                    attached.enter_context(watch.attach())
                try:
                    own_run()
                except Exception:
                    failed.append(thread)
                    raise

        if os.getpid() == process and thread.ident is None:
            vars(thread)["run"] = run
        original_start(thread)

    threading.Thread.start = start  # type: ignore[method-assign, assignment]
    try:
        yield failed
    finally:
        if threading.Thread.start is start:
            threading.Thread.start = original_start  # type: ignore[method-assign]


def watch_script(path: Path, args: list[str], options: dict[str, Any]) -> tuple[_C.Report, bool]:
    """The report, and whether the script completed. This process's main thread ends with it."""
    code = _compile(path)
    sys.argv = [str(path), *args]
    sys.path[0] = str(path.resolve().parent)
    # Unlike runpy's, this module stays, for the threads that outlast the script's last line.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=str(path.absolute()), __cached__=None)
    with DiscoveringWatch(**options) as watch, _attaching_threads(watch) as failed:
        ran = _completes(lambda: exec(code, vars(main)))
        # The interpreter's own last step. Plain joins would hang on the idle workers of a pool,
        # and on threads that wait for the main one.
        joined = _completes(threading._shutdown)  # type: ignore[attr-defined]
    return watch.report, ran and joined and not failed
