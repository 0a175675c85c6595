"""ONNX's ops, written in LibTorch's."""

from . import (  # noqa: F401  (they fill the table)
    attention,
    control,
    elementwise,
    images,
    indexing,
    linear,
    norms,
    quantized,
    recurrent,
    reductions,
    shapes,
    signals,
)
from .rounding import accumulator
from .table import KERNELS, VIEW, Subgraph, Unmapped, inner, inside, kernel_for

__all__ = [
    "KERNELS",
    "VIEW",
    "Subgraph",
    "Unmapped",
    "accumulator",
    "inner",
    "inside",
    "kernel_for",
]
