"""Writes a copy of a graph whose nodes compute in other dtypes, with casts where they differ."""

import collections
import dataclasses
import itertools
from typing import Any

import onnx_ir as ir
import torch

from .. import _C
from . import tensors
from .nodes import cast_label, constant_of, is_constant, label_of, op_of, set_label, subgraphs_of
from .types import (
    BODIES,
    FLOATS,
    FP32,
    Parameter,
    Types,
    formal_types,
    output_types,
    signature_of,
    tensor_dtype,
    types_of,
    weight_types,
)

ASKS_FOR_SHAPE = ("Shape", "Size")
CASTS = ("Cast", "CastLike")
_TOLD_DTYPE = ("RandomNormal", "RandomUniform", "RandomNormalLike", "RandomUniformLike", "EyeLike")
# Below this a constant is a mask, and above its cube it stands for "no limit".
_MASK = 1e9
_SUM_TAKES_AXES = 13  # as an input, from this opset on


@dataclasses.dataclass(frozen=True)
class Use:
    node: ir.Node
    position: int  # among its inputs; the one past them stands for its `value` attribute
    dtype: ir.DataType


@dataclasses.dataclass(frozen=True)
class Shift:
    """Multiplications by powers of two, in a dtype."""

    dtype: ir.DataType
    factors: tuple[float, ...]


class Layout:
    """Every node in one dtype, as a converter has it. A repair says more."""

    def __init__(self, dtype: ir.DataType) -> None:
        self.dtype = dtype

    def dtype_of(self, node: ir.Node) -> ir.DataType:
        return self.dtype

    def takes(self, parameter: Parameter, dtype: ir.DataType) -> bool:
        """An old opset lacks bf16, which says nothing of the numbers."""
        return not parameter.dtypes.isdisjoint(
            {dtype, FP32 if dtype == FP32 else ir.DataType.FLOAT16}
        )

    def weight_dtype(self, uses: list[Use]) -> ir.DataType:
        return self.dtype if all(use.dtype == self.dtype for use in uses) else FP32

    def floor(self, use: Use) -> float | None:
        """What a mask is clamped to before it is narrowed."""
        return None

    def shift(self, use: Use) -> Shift | None:
        return None

    def shift_of_output(self, position: int) -> Shift | None:
        return None

    def epsilon(self, node: ir.Node) -> float | None:
        """If that attribute is to change."""
        return None

    def sum_factor(self, node: ir.Node) -> float | None:
        """If this mean is to be a sum times a factor."""
        return None

    def stored(self, tensor: torch.Tensor, dtype: torch.dtype, use: Use) -> torch.Tensor | None:
        """None leaves it to a Cast, at which a watch can judge what it loses."""
        if dtype == torch.float32:
            return tensor.to(dtype)
        most = torch.finfo(dtype).max
        if (narrow := tensor.to(dtype)).isinf().any():
            is_limit = tensor.isfinite() & ((tensor <= -_MASK) | (tensor >= _MASK**3))
            narrow = narrow.clamp(-most, most).where(is_limit, narrow)
            if (narrow.isinf() & tensor.isfinite()).any():
                return None
        return None if _C.loses_small_values(tensor, dtype) else narrow


def is_rigid(node: ir.Node, types: Types, opsets: dict[str, int]) -> bool:
    """Its operands must keep their dtypes."""
    kinds = [types.get(value) for value in (*node.inputs, *node.outputs) if value and value.name]
    if op_of(node) in BODIES:
        return False
    return (
        op_of(node) == "BitCast"
        or signature_of(node, opsets) is None
        or bool(subgraphs_of(node))
        or not all(isinstance(kind, ir.TensorType) for kind in kinds)
    )


class _Writer:
    def __init__(self, model: ir.Model, layout: Layout) -> None:
        self._model, self._layout, self._opsets = model, layout, model.opset_imports
        self._old = types_of(model)
        self._new: Types = {}
        self._uses: dict[ir.Value, list[Use]] = collections.defaultdict(list)
        self._outputs: list[tuple[ir.Graph, int, ir.DataType]] = []
        self._made: dict[tuple[Any, ...], ir.Value] = {}
        self._names = {value.name for value in self._old}
        self._names.update(node.name for node in model.graph.all_nodes())

    def write(self, edges: ir.DataType | None) -> None:
        graph = self._model.graph
        self._new = {x: self._moved(self._old[x], edges) for x in graph.inputs}
        self._plan(graph, [self._moved(self._old[x], edges) for x in graph.outputs])
        returned = {graph.outputs[position] for graph, position, _ in self._outputs}
        for value, uses in self._uses.items():
            if constant_of(value) is not None and value not in returned:
                uses = self._store(value, uses)
            for use in uses:
                place = use.node.graph, use.node
                read = self._shifted(value, self._layout.shift(use), *place)
                read = self._as(read, use.dtype, *place, self._layout.floor(use))
                use.node.replace_input_with(use.position, read)
        for graph, position, dtype in self._outputs:
            self._return(graph, position, dtype)
        for value, kind in self._new.items():
            if value.type is not None and tensor_dtype(kind) in FLOATS:
                value.type = kind
        for node in list(graph.all_nodes()):
            if (factor := self._layout.sum_factor(node)) is not None:
                self._as_sum(node, factor)

    def _moved(self, kind: ir.TypeProtocol | None, dtype: ir.DataType | None) -> Any:
        return ir.TensorType(dtype) if dtype and tensor_dtype(kind) in FLOATS else kind

    def _plan(self, graph: ir.Graph, returns: list[ir.TypeProtocol | None]) -> None:
        self._new.update(weight_types(graph))
        for node in graph:
            self._plan_node(node)
        for position, kind in enumerate(returns):
            if (dtype := tensor_dtype(kind)) in FLOATS:
                self._outputs.append((graph, position, dtype))

    def _wanted(self, node: ir.Node, dtype: ir.DataType | None) -> dict[int, ir.DataType]:
        """The dtype for each of its inputs that is a float."""
        floats = {
            position: old
            for position, value in enumerate(node.inputs)
            if (old := tensor_dtype(self._old.get(value))) in FLOATS
        }
        if dtype is None or (signature := signature_of(node, self._opsets)) is None:
            return floats
        return {
            position: dtype if op_of(node) in BODIES or self._layout.takes(one, dtype) else FP32
            for position, _, one in signature.of_inputs(node)
            if position in floats
        }

    def _plan_node(self, node: ir.Node) -> None:
        op = op_of(node)
        rigid = is_constant(node) or is_rigid(node, self._old, self._opsets)
        dtype = None if rigid else self._layout.dtype_of(node)
        given: Types = {value: self._new.get(value) for value in filter(None, node.inputs)}
        for position, wanted in self._wanted(node, dtype).items():
            value, use = node.inputs[position], Use(node, position, wanted)
            casts = op in CASTS and position == 0 and constant_of(value) is None
            casts &= self._layout.floor(use) is None and self._layout.shift(use) is None
            if op not in ASKS_FOR_SHAPE and not casts:
                self._uses[value].append(use)
                # One value may be two of its inputs, and the first says most of the result.
                if node.inputs.index(value) == position:
                    given[value] = ir.TensorType(wanted)
        for graph in subgraphs_of(node).values():
            self._new.update(formal_types(node, graph, given))
            returns = [self._moved(self._old.get(value), dtype) for value in graph.outputs]
            self._plan(graph, returns)
            given.update(zip(graph.outputs, returns, strict=True))
        if dtype and tensor_dtype(self._old[node.outputs[0]]) in FLOATS:
            self._tell_dtype(node, dtype)
        if (epsilon := self._layout.epsilon(node)) is not None:
            node.attributes["epsilon"] = ir.AttrFloat32("epsilon", epsilon)
        if rigid:
            self._new.update({value: self._old[value] for value in node.outputs})
        else:
            self._new.update(
                zip(node.outputs, output_types(node, given, self._opsets), strict=True)
            )

    def _tell_dtype(self, node: ir.Node, dtype: ir.DataType) -> None:
        """Where an attribute decides the result's."""
        op, attributes = op_of(node), node.attributes
        signature = signature_of(node, self._opsets)
        if signature is None or not self._layout.takes(signature.outputs[0], dtype):
            dtype = FP32
        if op == "ConstantOfShape":
            old = tensors.read(attributes["value"].value) if attributes else torch.zeros(1)
            use = Use(node, 1, dtype)
            new = self._layout.stored(old, tensors.TORCH_DTYPES[dtype], use)
            attributes["value"] = ir.AttrTensor(
                "value", tensors.stored(old if new is None else new)
            )
        elif op == "Cast" or op in _TOLD_DTYPE or attributes.get_int("output_dtype"):
            name = "to" if op == "Cast" else "dtype" if op in _TOLD_DTYPE else "output_dtype"
            attributes[name] = ir.AttrInt64(name, dtype.value)

    def _store(self, value: ir.Value, uses: list[Use]) -> list[Use]:
        """Returns the uses that are still to be served."""
        old = constant_of(value)
        tensor = tensors.read(old)
        dtype = self._layout.weight_dtype(uses)
        own = next((use for use in uses if use.dtype == dtype), uses[0])
        new = self._layout.stored(tensor, tensors.TORCH_DTYPES[dtype], own)
        if new is not None and new is not tensor:
            stored = tensors.stored(new, old.name)
            stored.doc_string = old.doc_string
            stored.metadata_props.update(old.metadata_props)
            if (node := value.producer()) is not None:
                node.attributes.clear()
                node.attributes["value"] = ir.AttrTensor("value", stored)
            value.const_value = stored if node is None else None
            self._new[value] = ir.TensorType(dtype)
        if tensor.numel() != 1 or value.is_graph_input():
            return uses
        rest = []
        for use in uses:  # a copy of a number costs less than a cast
            copy = self._layout.stored(tensor, tensors.TORCH_DTYPES[use.dtype], use)
            if copy is None or (new is not None and use.dtype == dtype and copy.equal(new)):
                rest.append(use)
            else:
                constant = self._constant(value, copy, use.node.graph, use.node)
                use.node.replace_input_with(use.position, constant)
        return rest

    def _fresh(self, name: str) -> str:
        names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        self._names.add(free := next(one for one in names if one not in self._names))
        return free

    def _add(
        self,
        op: str,
        inputs: list[ir.Value],
        attributes: dict[str, Any],
        name: str,
        place: tuple[ir.Graph, ir.Node | None],
    ) -> ir.Value:
        result = ir.Value(name=self._fresh(name))
        node = ir.node(op, inputs, attributes, outputs=[result], name=self._fresh(f"{name}/{op}"))
        graph, reader = place
        graph.insert_before(reader, node) if reader else graph.append(node)
        return result

    def _constant(
        self, like: ir.Value, tensor: torch.Tensor, graph: ir.Graph, reader: ir.Node | None
    ) -> ir.Value:
        key = (like, graph, tensor.dtype, tensor.shape, tensor.item())
        if key not in self._made:
            name = f"{like.name}_{tensors.name_of(tensors.dtype_of(tensor))}"
            self._made[key] = self._add(
                "Constant", [], {"value": tensors.stored(tensor)}, name, (graph, reader)
            )
        return self._made[key]

    def _as(
        self,
        value: ir.Value,
        dtype: ir.DataType,
        graph: ir.Graph,
        reader: ir.Node | None,
        floor: float | None = None,
    ) -> ir.Value:
        if (own := tensor_dtype(self._new.get(value))) in (dtype, None):
            return value
        if (key := (value, graph, dtype, floor)) not in self._made:
            operand, place = value, (graph, reader)
            if floor is not None:
                lowest = torch.tensor(floor, dtype=tensors.TORCH_DTYPES[own])
                operands = [value, self._constant(value, lowest, graph, reader)]
                operand = self._add("Max", operands, {}, f"{value.name}_clamped", place)
            name = f"{value.name}_{tensors.name_of(dtype)}"
            cast = self._made[key] = self._add("Cast", [operand], {"to": dtype.value}, name, place)
            set_label(cast.producer(), cast_label(value, tensors.name_of(dtype)))
            cast.type, cast.shape = ir.TensorType(dtype), value.shape
        return self._made[key]

    def _shifted(
        self, value: ir.Value, shift: Shift | None, graph: ir.Graph, reader: ir.Node | None
    ) -> ir.Value:
        if shift is None:
            return value
        if (key := (value, graph, shift)) not in self._made:
            result = self._as(value, shift.dtype, graph, reader)
            for factor in shift.factors:
                number = torch.tensor(factor, dtype=tensors.TORCH_DTYPES[shift.dtype])
                operands = [result, self._constant(value, number, graph, reader)]
                result = self._add("Mul", operands, {}, f"{value.name}_scaled", (graph, reader))
                result.type, result.shape = ir.TensorType(shift.dtype), value.shape
                self._new[result] = result.type
            self._made[key] = result
        return self._made[key]

    def _as_sum(self, mean: ir.Node, factor: float) -> None:
        inputs, (result,), place = list(mean.inputs), mean.outputs, (mean.graph, mean)
        attributes = {name: attribute.value for name, attribute in mean.attributes.items()}
        if "axes" in attributes and self._opsets[""] >= _SUM_TAKES_AXES:
            axes = {"value_ints": attributes.pop("axes")}
            inputs.append(self._add("Constant", [], axes, f"{result.name}_axes", place))
        total = self._add("ReduceSum", inputs, attributes, f"{result.name}_sum", place)
        number = torch.tensor(factor, dtype=tensors.TORCH_DTYPES[self._layout.dtype_of(mean)])
        product = ir.node("Mul", [total, self._constant(result, number, *place)], name=mean.name)
        product.metadata_props.update(mean.metadata_props)
        set_label(product, label_of(mean))
        ir.convenience.replace_nodes_and_values(
            mean.graph, mean, [mean], [product], [result], product.outputs
        )

    def _return(self, graph: ir.Graph, position: int, dtype: ir.DataType) -> None:
        value = graph.outputs[position]
        shift = self._layout.shift_of_output(position) if graph is self._model.graph else None
        if (
            cast := self._as(self._shifted(value, shift, graph, None), dtype, graph, None)
        ) is value:
            return
        graph.outputs[position] = cast
        # The caller knows a result by its name.
        if graph is self._model.graph and value.producer() and value not in graph.outputs:
            own = tensors.name_of(self._new[value].dtype)  # type: ignore[union-attr]
            cast.name, value.name = value.name, self._fresh(f"{value.name}_{own}")
            cast.doc_string = value.doc_string
            cast.metadata_props.update(value.metadata_props)


def retype(model: ir.Model, layout: Layout, edges: ir.DataType | None = None) -> ir.Model:
    """Its inputs and outputs keep their dtypes, unless `edges` gives one."""
    copy = model.clone()
    _Writer(copy, layout).write(edges)
    return copy
