"""The sizes that a graph leaves free, and those that it computes."""

import math
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ShapeInferencePass

from .. import _C
from .._watch.models import tensors_in
from .inputs import is_free
from .nodes import constant_of, label_of, op_of, operands_of
from .retype import ASKS_FOR_SHAPE
from .types import Types, fp32_values

# The inputs that give the size of the result.
_SIZES = {
    **dict.fromkeys(("Range", "ConstantOfShape"), slice(None)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "Split", "TopK"), slice(1, 2)),
    **dict.fromkeys(("Resize", "Upsample", "Slice"), slice(1, None)),
    "Loop": slice(1),
}


def deciding_sizes(model: ir.Model, types: Types) -> set[ir.Value]:
    """The fp32 values from which a size is computed by rounding, as a speech model's length is.

    However small an error in them, on some other input it gives another size.
    """

    floats = fp32_values(types)
    pending = [
        (value, value in floats)
        for node in model.graph.all_nodes()
        for value in node.inputs[_SIZES.get(op_of(node), slice(0))]
        if value is not None
    ]
    seen = set(pending)
    while pending:
        value, rounded = pending.pop()
        if (node := value.producer()) is None or op_of(node) in ASKS_FOR_SHAPE:
            continue
        rounded |= op_of(node) == "Cast" and node.inputs[0] in floats
        # Not what is only compared, or a detector would be wide for the number of its boxes.
        new = {(x, rounded) for x in operands_of(node) if rounded or x not in floats} - seen
        seen |= new
        pending += new
    return {value for value, rounded in seen if rounded and value in floats}


def _count(mean: ir.Node) -> int:
    shape, axes = mean.inputs[0].shape, mean.attributes.get_ints("axes")
    if len(mean.inputs) > 1 and (given := mean.inputs[1]) is not None:
        axes = None if (held := constant_of(given)) is None else held.numpy().ravel().tolist()
    if shape is None or not axes:
        return 0
    sizes = [shape[axis] for axis in axes]
    return 0 if any(map(is_free, sizes)) else math.prod(sizes)


def counts_of_means(model: ir.Model) -> dict[str, int]:
    """By label, how many elements each ReduceMean takes at once, or 0 if that may vary."""

    def counts(graph: ir.Graph) -> dict[str, int]:
        return {label_of(x): _count(x) for x in graph.all_nodes() if op_of(x) == "ReduceMean"}

    if all((known := counts(model.graph)).values()):
        return known
    inference = ShapeInferencePass(check_type=False, strict_mode=False)
    return counts(inference(model.clone()).model.graph)


class Growing:
    """ONNX declares no limits. An axis of 1, such as a batch, stays so."""

    def __init__(self, graph: ir.Graph, calls: list[dict[str, Any]], dtype: torch.dtype) -> None:
        self._source = max(calls, key=lambda call: sum(x.numel() for x in tensors_in(call)))
        self._dtype = dtype
        self._axes = {
            value.name: [
                i for i, size in enumerate(value.shape) if is_free(size) and x.shape[i] > 1
            ]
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
