"""Builds AOTInductor packages with probes. See docs/watching.md."""

import os
from pathlib import Path
from typing import IO, Any

import torch

from .. import _C
from .._base.files import staged
from .._torch_private.dispatch import unwatched
from .._torch_private.patches import inductor


def compile_package(
    exported: "torch.export.ExportedProgram",
    package_path: str | os.PathLike[str] | IO[bytes] | None = None,
    **options: Any,
) -> Any:
    """torch._inductor.aoti_compile_and_package, with probes that let a watch see the kernels.

    The package gives the same bits as one without them, and needs no halfwatch to run. `options`
    are PyTorch's own, such as `inductor_configs`.
    """
    if not isinstance(exported, torch.export.ExportedProgram):
        raise TypeError(f"compile_package takes an ExportedProgram, not {type(exported).__name__}")
    with unwatched():
        if not isinstance(package_path, str | os.PathLike):
            return inductor().compile_package(exported, package_path, options)
        path = Path(package_path)
        if path.suffix != ".pt2":
            raise _C.Error(f"{path}: the name of a package must end in .pt2")
        with staged(path) as stage:
            inductor().compile_package(exported, str(stage.path), options)
            stage.keep()
        return os.fspath(package_path)
