"""The way in to ONNX, whose packages are imported only then."""

import importlib
import os
from pathlib import Path
from typing import Any

import torch

from .. import _C


def require(*packages: str) -> Any:
    """Returns the first."""
    try:
        return [importlib.import_module(package) for package in packages][0]  # noqa: RUF015
    except ImportError as error:
        raise _C.Error(f"ONNX needs {error.name}: pip install 'halfwatch[onnx]'") from None


def load_onnx(
    path: str | os.PathLike[str], *, accumulate: torch.dtype = torch.float32
) -> torch.nn.Module:
    """A module that runs an ONNX file on the CPU, with each value in the dtype that the file gives.

    It takes the graph's inputs by position or name, and returns a tensor or a tuple; `save(path)`
    writes it. With `accumulate=torch.float16`, sums and matmuls of fp16 values add up in fp16.
    """
    if accumulate not in (torch.float32, torch.float16):
        raise _C.Error(f"accumulate must be fp32 or fp16, not {accumulate}")
    require("onnx", "onnx_ir")
    from . import files
    from .model import OnnxModel

    file = files.read(Path(path))
    try:
        return OnnxModel(file, accumulate)
    except _C.Error as error:
        raise _C.Error(f"{path}: {error}") from None
