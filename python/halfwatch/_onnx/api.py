"""The public functions for ONNX, which import its packages only when they are called."""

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
        raise _C.Error(f"accumulate must be torch.float32 or torch.float16, not {accumulate!r}")
    require("onnx", "onnx_ir")
    from . import files
    from .model import OnnxModel

    file = files.read(Path(path))
    try:
        return OnnxModel(file, accumulate)
    except _C.Error as error:
        raise _C.Error(f"{path}: {error}") from None


def node_block_list(report: _C.Report, model: Any, *, margin_bits: float = 1) -> list[str]:
    """The names of the nodes that an ONNX converter must leave in fp32.

    `model` is the path or the ModelProto of an fp32 model. `report` is a forecast of that file, or
    `forecast(..., model=module, narrow_casts=True)` of the module that was exported to it.
    """
    if not report.target:
        raise _C.Error("node_block_list takes the report of a forecast, not of a watch")
    counts = report.counts
    if report.unobserved or counts.dropped_findings or counts.dropped_sites or not counts.observed:
        raise _C.Error(f"the forecast is not whole, so no list can be trusted:\n{report}")
    onnx = require("onnx", "onnx_ir")
    from . import files
    from .block_list import blocked_nodes

    if not isinstance(model, str | os.PathLike | onnx.ModelProto):
        raise TypeError(f"model must be a path or an onnx.ModelProto, not {type(model).__name__}")
    proto = model if isinstance(model, onnx.ModelProto) else files.parse(Path(model))
    return blocked_nodes(report, files.graph_of(proto), margin_bits)
