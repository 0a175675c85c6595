"""Python runs this as a watch's child starts. Once the child has imported torch, it imports
halfwatch, which joins the watch. The child may be any Python, so this needs only the old library.
"""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


def _join() -> None:
    try:
        import halfwatch  # noqa: F401
    except Exception as error:
        for folder in os.environ["HALFWATCH_FOLLOW"].split(os.pathsep):
            mark = os.path.join(folder, f"{os.getpid()}-0.refused")
            with contextlib.suppress(OSError), open(mark, "wb") as file:
                why = f"{sys.executable} uses torch, and cannot import halfwatch: {error}"
                file.write(why.encode(errors="backslashreplace"))


class _AfterTorch:
    searching = False

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self.searching:
            return None
        self.searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None

        def exec_module(module: Any) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            sys.meta_path.remove(self)
            _join()

        spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(
            sys.modules.setdefault("_sitecustomize", importlib.util.module_from_spec(spec))
        )


if os.environ.get("HALFWATCH_FOLLOW"):
    sys.meta_path.insert(0, _AfterTorch())
_run_the_one_that_this_hides()
