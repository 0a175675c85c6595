"""The dtypes and the scales that a repair has chosen, as the writer of a graph asks for them."""

import onnx_ir as ir
import torch

from .. import _C
from .._repair.epsilons import scaled_number
from . import tensors
from .nodes import label_of
from .retype import Layout, Shift, Use
from .source import Source
from .types import FP32, Parameter


def _shift(shift: "_C.Conversion.Shift") -> Shift:
    return Shift(tensors.ONNX_DTYPES[shift.dtype], tuple(shift.factors))


class Chosen(Layout):
    def __init__(self, source: Source, conversion: _C.Conversion) -> None:
        super().__init__(tensors.ONNX_DTYPES[conversion.narrow])
        self._source, self._entries = source, source.entries
        self._conversion, self._edits = conversion, conversion.edits

    def dtype_of(self, node: ir.Node) -> ir.DataType:
        entry = self._entries.get(label_of(node))
        return tensors.ONNX_DTYPES[self._edits[entry.index].dtype] if entry else FP32

    def takes(self, parameter: Parameter, dtype: ir.DataType) -> bool:
        return dtype in parameter.dtypes

    def _value(self, use: Use) -> int | None:
        entry = self._entries.get(label_of(use.node))
        return entry.values.get(use.position) if entry else None

    def weight_dtype(self, uses: list[Use]) -> ir.DataType:
        """A branch that no input took has no say."""
        values = list(map(self._value, uses))
        narrow = None not in values and self._conversion.is_narrow(values[0])  # type: ignore[arg-type]
        if narrow and any(use.dtype == self.dtype for use in uses):
            return self.dtype
        return super().weight_dtype(uses)

    def floor(self, use: Use) -> float | None:
        if use.dtype == FP32 or not (entry := self._entries.get(label_of(use.node))):
            return None
        edit, value = self._edits[entry.index], self._value(use)
        if value is None:
            is_mask = use.position in edit.masks
        else:
            is_mask = self._conversion.is_mask(value)
            is_mask |= any(cast.saturates for cast in edit.casts if cast.value == value)
        return self._conversion.lowest if is_mask else None

    def shift(self, use: Use) -> Shift | None:
        if (value := self._value(use)) is None:
            return None
        index = self._entries[label_of(use.node)].index
        # Concat's operands have one position between them.
        position = use.position if use.position in self._source.calls[index].given else 0
        shifts = self._edits[index].shifts
        return next((_shift(x) for x in shifts if (x.position, x.value) == (position, value)), None)

    def shift_of_output(self, position: int) -> Shift | None:
        index = self._source.stores.get(position)
        return None if index is None else next(map(_shift, self._edits[index].shifts), None)

    def _number(self, node: ir.Node, position: int) -> float | None:
        """If it is to change."""
        if not (entry := self._entries.get(label_of(node))):
            return None
        edit = self._edits[entry.index]
        if position not in edit.numbers and position not in edit.epsilons:
            return None
        number = self._source.calls[entry.index].numbers[position]
        return scaled_number(number, edit.numbers.get(position, 0), position in edit.epsilons)

    def epsilon(self, node: ir.Node) -> float | None:
        entry = self._entries.get(label_of(node))
        position = self._source.calls[entry.index].attributes.get("epsilon") if entry else None
        return None if position is None else self._number(node, position)

    def sum_factor(self, node: ir.Node) -> float | None:
        entry = self._entries.get(label_of(node))
        if entry is None or not (lift := self._edits[entry.index].lift):
            return None
        return 2.0**lift / self._source.calls[entry.index].count

    def stored(self, tensor: torch.Tensor, dtype: torch.dtype, use: Use) -> torch.Tensor:
        if (value := self._value(use)) is not None:
            if exponent := self._conversion.exponent(value):
                tensor = tensor.float() * 2.0**-exponent
        elif (number := self._number(use.node, use.position)) is not None:
            tensor = torch.full(tensor.shape, number, dtype=torch.float32)
        if (floor := self.floor(use)) is not None:
            tensor = tensor.clamp(min=floor).where(tensor.isfinite(), tensor)
        return tensor.to(dtype)
