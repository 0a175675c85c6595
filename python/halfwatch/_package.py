"""Builds AOTInductor packages with probes. See docs/compiled.md."""

import os
import tempfile
from pathlib import Path
from typing import IO, Any

import torch

from . import _C
from ._patches import HOOK_KEYS, inductor


def compile_package(
    exported: "torch.export.ExportedProgram",
    package_path: str | os.PathLike[str] | IO[bytes] | None = None,
    **options: Any,
) -> Any:
    """torch._inductor.aoti_compile_and_package, with probes that let a watch see the kernels.

    The package gives the same bits as one without them, and needs no halfwatch to run.
    """
    if not isinstance(exported, torch.export.ExportedProgram):
        raise TypeError(f"compile_package takes an ExportedProgram, not {type(exported).__name__}")
    with torch._C._ExcludeDispatchKeyGuard(HOOK_KEYS):
        if not isinstance(package_path, str | os.PathLike):
            return inductor().compile_package(exported, package_path, options)
        path = Path(package_path)
        if path.suffix != ".pt2":
            raise _C.Error(f"{path}: the name of a package must end in .pt2")
        if path.is_dir():
            raise _C.Error(f"{path} is a folder")
        try:  # An older package stays until this one is whole.
            folder = tempfile.TemporaryDirectory(dir=path.parent, prefix=".halfwatch")
        except OSError as error:
            raise _C.Error(f"{path}: cannot write there: {error.strerror}") from None
        with folder:
            built = Path(folder.name, path.name)
            inductor().compile_package(exported, str(built), options)
            built.replace(path)
        return os.fspath(package_path)
