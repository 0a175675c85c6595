"""Makes a repair's edits to the nodes of an exported program."""

from typing import Any

import torch
from torch.fx import Node

from .. import _C
from .._torch_private import fx
from .calls import SUMS
from .epsilons import scaled_number
from .exponents import Call

aten = torch.ops.aten
# The metadata that says where in the model a node is.
_PLACE = ("nn_module_stack", "stack_trace", "torch_fn", "source_fn_stack")


class Editor:
    def __init__(
        self, code: torch.fx.Graph, conversion: _C.Conversion, values: dict[int, Node]
    ) -> None:
        self._code, self._lowest, self._values = code, conversion.lowest, values
        self._shared: dict[tuple[Any, ...], Node] = {}

    def edit(self, node: Node, output: int | None, edit: "_C.Conversion.Edit", call: Call) -> None:
        """`output` says which of its values, if the node is the graph's output."""
        keys = fx.keys_of(node)
        casts = {(cast.position, cast.value): cast for cast in edit.casts}
        shifts = {(shift.position, shift.value): shift for shift in edit.shifts}
        for operand in casts | shifts:
            position, old = operand[0], self._values[operand[1]]
            new = self._converted(old, casts.get(operand), shifts.get(operand), node)
            given = fx.argument(node, keys[position])
            if output is None:
                given = torch.fx.map_arg(given, lambda x, old=old, new=new: new if x is old else x)  # type: ignore[misc]
            else:
                given = (*given[:output], new, *given[output + 1 :])
            fx.set_argument(node, keys[position], given)
        exponents, epsilons = edit.numbers, edit.epsilons
        for position in (*exponents, *epsilons):
            exponent = exponents.get(position, 0)
            number = scaled_number(call.numbers[position], exponent, position in epsilons)
            fx.set_argument(node, keys[position], number)
        for position in edit.masks:
            fx.set_argument(node, keys[position], self._lowest)
        if edit.borrows_type:
            node.target, node.args, node.kwargs = aten.to.dtype, (node.args[0], edit.dtype), {}
        elif edit.dtype_position is not None:
            fx.set_argument(node, keys[edit.dtype_position], edit.dtype)
        if edit.lift:
            with self._code.inserting_before(node):
                total = self._code.call_function(SUMS[node.target], node.args, node.kwargs)
            total.meta = dict(node.meta)
            node.target, node.kwargs = aten.mul.Tensor, {}
            node.args = (total, 2.0**edit.lift / call.count)

    def _converted(
        self,
        value: Node,
        cast: "_C.Conversion.Cast | None",
        shift: "_C.Conversion.Shift | None",
        reader: Node,
    ) -> Node:
        if cast and shift and cast.dtype == shift.dtype:
            return self._shifted(self._cast(value, cast, reader), shift, reader)
        value = self._shifted(value, shift, reader) if shift else value
        return self._cast(value, cast, reader) if cast else value

    def _shifted(self, value: Node, how: "_C.Conversion.Shift", reader: Node) -> Node:
        for factor in how.factors:
            value = self._insert(reader, aten.mul.Tensor, (value, factor), how.dtype, how.shared)
        return value

    def _cast(self, value: Node, how: "_C.Conversion.Cast", reader: Node) -> Node:
        if how.saturates:
            args = (value, self._lowest)
            value = self._insert(reader, aten.clamp_min.default, args, torch.float32, how.shared)
        return self._insert(reader, fx.CAST, (value,), how.dtype, how.shared)

    def _insert(
        self, reader: Node, op: Any, args: tuple[Any, ...], dtype: torch.dtype, shared: bool
    ) -> Node:
        """`dtype` is that of its result. If it is `shared`, later readers take it too."""
        if (key := (op, *args)) in self._shared:
            return self._shared[key]
        with self._code.inserting_before(reader):
            node = self._code.call_function(op, args, {"dtype": dtype} if op is fx.CAST else {})
        place = args[0] if reader.op == "output" else reader
        node.meta = {name: place.meta[name] for name in _PLACE if name in place.meta}
        node.meta["val"] = fx.retyped(args[0].meta["val"], dtype)
        if shared:
            self._shared[key] = node
        return node
