"""Inputs of growing size along a graph's free axes, made from the given ones."""

from typing import Any

import onnx_ir as ir
import torch

from .. import _C
from .._watch.models import tensors_in
from .inputs import is_free


class Growing:
    """ONNX declares no limits. An axis of 1, such as a batch, stays so."""

    def __init__(self, graph: ir.Graph, calls: list[dict[str, Any]], dtype: torch.dtype) -> None:
        self._source = max(calls, key=lambda call: sum(x.numel() for x in tensors_in(call)))
        self._dtype = dtype
        self._axes = {
            value.name: [i for i, size in enumerate(value.shape) if is_free(size) and x.shape[i] > 1]
            for value in graph.inputs
            if torch.is_tensor(x := self._source.get(value.name)) and value.shape is not None
        }
        by_size: dict[int, str] = {}
        for name, axes in self._axes.items():
            for axis in axes:
                by_size.setdefault(self._source[name].shape[axis], f"{name}.shape[{axis}]")
        self.free_sizes = ", ".join(by_size.values())

    def call(self, step: int) -> dict[str, Any]:
        call = dict(self._source)
        for name, axes in self._axes.items():
            sizes = enumerate(call[name].shape)
            shape = [_C.first_step(size) << step if i in axes else size for i, size in sizes]
            call[name] = _C.resized(call[name], shape, self._dtype) if axes else call[name]
        return call
