"""An ONNX graph as the library's repair sees it, and what that observes of a run."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from .. import _C
from .._base.text import as_utf8
from .._repair import scales
from .._repair.exponents import Call
from .._torch_private.fx import aten_schema
from . import ops, tensors
from .functions import has_body
from .nodes import constant_of, is_constant, label_of, lines_of, module_of, op_of, subgraphs_of
from .program import Program, Values
from .retype import ASKS_FOR_SHAPE, CASTS, is_rigid
from .sizes import counts_of_means, deciding_sizes
from .types import (
    BODIES,
    FLOATS,
    FP32,
    fp32_values,
    schema_of,
    signature_of,
    tensor_dtype,
    types_of,
)

Kind = _C.Graph.Kind
# The ops that take a constant of one element as the source took a number.
_TAKE_NUMBERS = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Clip", "Where", "Pad", "Range"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}
_FUNCTIONS_LIKE = {"Attention": "scaled_dot_product_attention"}


@dataclasses.dataclass
class Entry:
    """Of a node that computes with floats."""

    index: int
    values: dict[int, int]  # by the position of the input
    numbers: dict[int, float]
    own_cast: bool = False
    cast_back: bool = False


def _schema(like: str) -> torch.FunctionSchema | None:
    name, _, overload = like.partition(".")
    return aten_schema(name, overload) if name else None


def _is_edge(value: ir.Value) -> bool:
    """A caller may put another weight in its place, or gets it as it is."""
    return bool(value.is_graph_input() or value.is_graph_output())


def _is_view(result: Any, operand: Any) -> bool:
    return (
        torch.is_tensor(result)
        and torch.is_tensor(operand)
        and result.untyped_storage().data_ptr() == operand.untyped_storage().data_ptr()
    )


def _neighbours(node: ir.Node) -> str:
    """Tells a node from its module's others, or with no module from those of other kinds."""
    weights = [list(x.shape) for value in node.inputs if value and (x := constant_of(value))]
    readers = sorted({reader.op_type for value in node.outputs for reader in value.consumers()})
    return f"{weights} {readers}"


class Source:
    def __init__(
        self, original: ir.Model, wide: Program, narrow: ir.DataType, rescale: bool
    ) -> None:
        """`wide` is the original with every float in fp32."""
        self._rescale = rescale
        self.graph = _C.Graph()
        self.entries: dict[str, Entry] = {}  # by label
        self.stores: dict[int, int] = {}  # the node of each output, by its position
        self.calls: list[Call] = []  # for each node of `graph`
        self._unscaled: set[int] = set()  # the values that are given or taken by name or place
        self._wide, self._narrow, self._opsets = wide, narrow, wide.model.opset_imports
        self._values: dict[ir.Value, int] = {}
        self._leaves: dict[ir.Value, int] = {}  # the node of each input and weight
        self._is_float = fp32_values(wide.types).__contains__
        self._kept = deciding_sizes(wide.model, wide.types)
        types = types_of(original)
        self._casts = {
            label_of(node): [tensor_dtype(types.get(x)) for x in (node.inputs[0], node.outputs[0])]
            for node in original.graph.all_nodes()
            if op_of(node) == "Cast"
        }
        graph, own = wide.model.graph, original.graph
        for value, old in zip(graph.inputs, own.inputs, strict=True):
            if self._is_float(value) and not value.is_initializer():
                self._add_leaf(value, Kind.input, old.dtype == narrow, old.dtype != narrow)
        self._read(graph)
        for position, (value, old) in enumerate(zip(graph.outputs, own.outputs, strict=True)):
            if self._is_float(value):
                is_narrow = types[old].dtype == narrow  # type: ignore[union-attr]
                into = self.graph.add_value(as_utf8(value.name), False, is_narrow, not is_narrow)
                place = (as_utf8(value.name), "output", "", "")
                self.stores[position] = self.graph.add_onnx_node(
                    Kind.store, None, place, "", "", [[self._value(value)], []], [into]
                )
                self.calls.append(Call("store", [into], {0}))

    def _why_fixed(self, node: ir.Node) -> str:
        """Nothing if it may be narrow. What runs elsewhere cannot be verified so."""
        op, opset = node.op_type, self._opsets.get(node.domain, 1)
        if op_of(node) in BODIES:
            return "values enter and leave a subgraph in fp32"
        signature = signature_of(node, self._opsets)
        runs_here = op_of(node) in ops.KERNELS or has_body(schema_of(node.domain, op, opset))
        if signature is None or not runs_here:
            return f"halfwatch does not know what {op} does inside"
        floats = (*signature.of_inputs(node), *signature.of_outputs(node))
        first = next(parameter for _, value, parameter in floats if self._is_float(value))
        if self._narrow not in first.dtypes:
            return f"in opset {opset}, {op} has no {tensors.name_of(self._narrow)}"
        is_fixed = is_rigid(node, self._wide.types, self._opsets)
        return f"the operands of {op} must keep their dtypes" if is_fixed else ""

    def _add_leaf(self, value: ir.Value, kind: "_C.Graph.Kind", external: bool, wide: bool) -> None:
        made = self._values[value] = self.graph.add_value(
            as_utf8(value.name), False, external, wide
        )
        place = (as_utf8(value.name), kind.name, "", "")  # type: ignore[attr-defined]
        self._leaves[value] = self.graph.add_onnx_node(kind, None, place, "", "", [], [made])
        self.calls.append(Call())
        if _is_edge(value):
            self._unscaled.add(made)

    def _value(self, value: ir.Value) -> int:
        if value not in self._values:
            self._add_leaf(value, Kind.weight, False, value in self._kept)
        return self._values[value]

    def _read(self, graph: ir.Graph) -> None:
        for node in graph:
            for inner in subgraphs_of(node).values():
                for value in filter(self._is_float, inner.inputs):
                    # Its range is judged where it is read.
                    self._values[value] = self.graph.add_value(
                        as_utf8(value.name), False, False, True
                    )
                self._read(inner)
                self._unscaled.update(self._values[x] for x in inner.outputs if x in self._values)
            skipped = is_constant(node) or op_of(node) in ASKS_FOR_SHAPE
            if not skipped and any(map(self._is_float, (*node.inputs, *node.outputs))):
                self._read_node(node)

    def _numbers(self, node: ir.Node) -> dict[int, float]:
        if op_of(node) == "ConstantOfShape":
            attribute = node.attributes.get("value")
            return {1: tensors.read(attribute.value).item() if attribute else 0.0}
        held = {
            i: self._wide.constants.get(x) for i, x in enumerate(node.inputs) if self._is_float(x)
        }
        numbers = {i: x.item() for i, x in held.items() if x is not None and x.numel() == 1}
        return numbers if op_of(node) in _TAKE_NUMBERS else {}

    def _copies(self, node: ir.Node) -> bool:
        """Whether it counts as a copy, even if its kernel returns a view of its operand.

        A view has the dtype of what it views. Where there is to be no fp32, an input is cast first.
        """
        first = node.inputs[0] if node.inputs else None
        is_input = first is not None and first.is_graph_input() and not first.is_initializer()
        return op_of(node) in CASTS or (self._rescale and is_input)

    def _read_node(self, node: ir.Node) -> None:
        op, label = op_of(node), label_of(node)
        like = ops.KERNELS[op].like if op in ops.KERNELS else _FUNCTIONS_LIKE.get(op, "")
        like = "clone" if like == ops.VIEW and self._copies(node) else like
        kind = Kind.view if like == ops.VIEW else Kind.op
        kind = Kind.opaque if (why_fixed := self._why_fixed(node)) else kind
        numbers = self._numbers(node)
        values = {
            position: self._value(value)
            for position, value in enumerate(node.inputs)
            if self._is_float(value) and position not in numbers
        }
        entry = self.entries[label] = Entry(0, values, numbers)
        before, after = self._casts.get(label, (None, None))
        if before in FLOATS and after in FLOATS:
            entry.own_cast, entry.cast_back = after == FP32, after != FP32
        args = [[values[i]] if i in values else [] for i in range(len(node.inputs))]
        args = self._laid_out(
            node, entry, args, [], lambda parts: [x for one in parts for x in one]
        )
        for value in node.outputs:
            name = as_utf8(value.name or "")
            self._values[value] = self.graph.add_value(name, False, False, value in self._kept)
        source = next(iter(lines_of(node)), "")
        entry.index = self.graph.add_onnx_node(
            kind,
            _schema("type_as" if entry.cast_back else like) if kind == Kind.op else None,
            (as_utf8(label), node.op_type, "" if source else _neighbours(node), why_fixed),
            as_utf8(module_of(node)),
            source,
            [*args, []],
            [self._values[value] for value in node.outputs if value.name],
        )
        self.calls.append(self._call(node, numbers))

    def _call(self, node: ir.Node, numbers: dict[int, float]) -> Call:
        op, past = op_of(node), len(node.inputs)
        call = Call(op)
        for index, value in enumerate(node.outputs):
            is_read = value.name and (index == 0 or value.uses() or value.is_graph_output())
            call.results.append(self._values[value] if is_read else None)
        call.given = {i for i, x in enumerate(node.inputs) if x is not None} | numbers.keys()
        shared = {i for i, x in enumerate(node.inputs) if x and _is_edge(x)}
        call.numbers = {i: number for i, number in numbers.items() if i not in shared}
        plain = (ir.AttributeType.FLOAT, ir.AttributeType.INT, ir.AttributeType.STRING)
        call.options = {x.name: x.value for x in node.attributes.values() if x.type in plain}
        if op == "Concat":
            call.given = {0}
        elif op == "Pow":
            exponent = self._wide.constants.get(node.inputs[1])
            if exponent is not None and exponent.numel() == 1 and 1 not in shared:
                call.options["exponent"] = exponent.item()
        elif op in ops.KERNELS and "epsilon" in (defaults := ops.KERNELS[op].keywords):
            call.attributes["epsilon"] = past
            call.numbers[past] = call.options.get("epsilon", defaults["epsilon"])
        return call

    @staticmethod
    def _laid_out(node: ir.Node, entry: Entry, args: list[Any], absent: Any, joined: Any) -> Any:
        """As the ATen op that it is like takes them."""
        if op_of(node) == "Concat":
            return [joined(args)]
        if op_of(node) == "ConstantOfShape":
            return [*args, absent]
        return [*args, args[0]] if entry.cast_back else args

    def solver(self) -> Callable[[_C.Ranges], _C.Scales]:
        for label, count in counts_of_means(self._wide.model).items():
            if entry := self.entries.get(label):
                self.calls[entry.index].count = count
        return scales.solver(self.calls, self._unscaled)

    def observed(self, observer: _C.Observer) -> Any:
        """Takes the inputs of a call, and returns its outputs. An experiment writes to tensors."""
        constants = self._wide.constants
        weights = {value: constants[value].clone() for value in self._leaves if value in constants}
        inside: list[torch.Tensor] = []

        def saw(node: ir.Node, given: Sequence[Any], made: Sequence[Any]) -> None:
            if entry := self.entries.get(label_of(node)):
                args = self._laid_out(node, entry, list(given), None, list)
                for position, number in entry.numbers.items():
                    args[position] = number
                results = [x for x, value in zip(made, node.outputs, strict=False) if value.name]
                if self._copies(node):
                    results = [x.clone() if _is_view(x, given[0]) else x for x in results]
                observer.saw(entry.index, [*args, entry.own_cast or None], results + inside)
            inside.clear()

        def run(inputs: Values) -> list[Any]:
            values = weights | inputs
            for value, index in self._leaves.items():
                observer.saw(index, [], [values[value]])
            previous = ops.inside.set(inside)
            try:
                outputs = self._wide.run(values, saw)
            finally:
                ops.inside.reset(previous)
            for position, index in self.stores.items():
                observer.saw(index, [outputs[position], None], [])
            return outputs

        return run
