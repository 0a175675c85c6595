"""The type of each value, from the ops' schemas: converters leave a file's value_info stale."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

import onnx

from .. import _C
from . import runtime
from .nodes import constant_of, describe, is_constant, op_of, subgraphs_of
from .tensors import name_of

Types = dict[ir.Value, ir.TypeProtocol | None]
FP32 = ir.DataType.FLOAT
FLOATS = (FP32, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)  # those that a conversion changes
# The ops whose results have the types of a subgraph's last ones.
BODIES = {"If": "then_branch", "Loop": "body", "Scan": "body"}


@dataclasses.dataclass(frozen=True)
class Parameter:
    variable: str | None  # those with the same one have the same type
    dtypes: frozenset[ir.DataType]  # of the tensors that it takes
    is_tensor: bool  # and never a sequence


@dataclasses.dataclass(frozen=True)
class Signature:
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]

    def of_inputs(self, node: ir.Node) -> Iterator[tuple[int, ir.Value, Parameter]]:
        return _paired(node.inputs, self.inputs)

    def of_outputs(self, node: ir.Node) -> Iterator[tuple[int, ir.Value, Parameter]]:
        return _paired(node.outputs, self.outputs)


def _paired(
    values: Sequence[ir.Value | None], parameters: Sequence[Parameter]
) -> Iterator[tuple[int, ir.Value, Parameter]]:
    for position, value in enumerate(values if parameters else ()):
        if value is not None:  # only the last parameter can take several
            yield position, value, parameters[min(position, len(parameters) - 1)]


@functools.cache
def schema_of(domain: str, op: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op, opset, domain) if onnx.defs.has(op, opset, domain) else None


@functools.cache
def _signature(domain: str, op: str, opset: int) -> Signature | None:
    own = schema_of(domain, op, opset)
    if (schema := own or runtime.schema_of(domain, op)) is None:
        return None
    allowed = {one.type_param_str: one.allowed_type_strs for one in schema.type_constraints}

    def parameter(formal: Any) -> Parameter:
        name = formal.type_str if own else formal.typeStr
        texts = allowed.get(name, [name])
        dtypes = frozenset(one for one in ir.DataType if f"tensor({one.name.lower()})" in texts)
        shared = name in allowed and (formal.is_homogeneous if own else formal.isHomogeneous)
        return Parameter(name if shared else None, dtypes, len(dtypes) == len(texts))

    return Signature(tuple(map(parameter, schema.inputs)), tuple(map(parameter, schema.outputs)))


def signature_of(node: ir.Node, opsets: dict[str, int]) -> Signature | None:
    return _signature(node.domain, node.op_type, opsets.get(node.domain, 1))


def tensor_dtype(kind: ir.TypeProtocol | None) -> ir.DataType | None:
    return kind.dtype if isinstance(kind, ir.TensorType) else None


def fp32_values(types: Types) -> set[ir.Value]:
    return {value for value, kind in types.items() if tensor_dtype(kind) == FP32}


def _inferred(node: ir.Node, types: Types, opsets: dict[str, int]) -> dict[str, onnx.TypeProto]:
    """By ONNX's own rules, which are slower, and know what an attribute decides."""
    schema = schema_of(node.domain, node.op_type, opsets.get(node.domain, 1))
    given = {value.name: types.get(value) for value in filter(None, node.inputs)}
    if schema is None or None in given.values() or subgraphs_of(node):
        return {}
    protos = {name: ir.serde.serialize_type(kind) for name, kind in given.items()}
    try:
        found: dict[str, onnx.TypeProto] = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), protos
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    return found


def _variables(node: ir.Node, signature: Signature, types: Types) -> dict[str, ir.TypeProtocol]:
    bound: dict[str, ir.TypeProtocol] = {}
    for _, value, parameter in signature.of_inputs(node):
        if parameter.variable is None or (kind := types.get(value)) is None:
            continue
        if (first := bound.setdefault(parameter.variable, kind)).dtype != kind.dtype:
            raise _C.Error(
                f"{describe(node)} mixes {name_of(first.dtype)} and {name_of(kind.dtype)} in "
                f"{value.name!r}, which no runtime accepts; a converter may have left out a Cast"
            )
    return bound


def output_types(
    node: ir.Node, types: Types, opsets: dict[str, int]
) -> list[ir.TypeProtocol | None]:
    """`types` has those of its inputs, and of its subgraphs' outputs."""
    op = op_of(node)
    if is_constant(node):
        return [ir.TensorType(constant_of(node.outputs[0]).dtype)]
    if op == "Cast" and "to" in node.attributes:
        return [ir.TensorType(ir.DataType(node.attributes["to"].value))]
    if op in BODIES:
        outputs = subgraphs_of(node)[BODIES[op]].outputs
        return [types.get(value) for value in outputs[len(outputs) - len(node.outputs) :]]
    if (signature := signature_of(node, opsets)) is None:
        return [value.type for value in node.outputs]
    bound = _variables(node, signature, types)
    found: list[ir.TypeProtocol | None] = [None] * len(node.outputs)
    inferred = None
    for position, value, parameter in signature.of_outputs(node):
        if parameter.variable in bound:
            found[position] = bound[parameter.variable]
        elif len(parameter.dtypes) == 1 and parameter.is_tensor:
            found[position] = ir.TensorType(*parameter.dtypes)
        elif value.name:
            inferred = _inferred(node, types, opsets) if inferred is None else inferred
            own = inferred.get(value.name)
            if own:
                found[position] = ir.serde.deserialize_type_proto_for_type(own)
            else:  # ONNX Runtime's own ops, such as attention with a cache that was empty
                first = tensor_dtype(types.get(node.inputs[0])) if node.inputs else None
                follows = first in FLOATS and first in parameter.dtypes
                follows &= value.dtype is None or value.dtype in FLOATS
                found[position] = ir.TensorType(first) if follows else value.type
    return found


def formal_types(node: ir.Node, graph: ir.Graph, types: Types) -> Types:
    """Of a subgraph's inputs, which need not declare theirs."""
    given = [types.get(value) for value in node.inputs]
    if op_of(node) == "Loop":
        given[:2] = ir.TensorType(ir.DataType.INT64), ir.TensorType(ir.DataType.BOOL)
    if op_of(node) not in BODIES or len(given) != len(graph.inputs):
        return {value: value.type for value in graph.inputs}
    return dict(zip(graph.inputs, given, strict=True))


def weight_types(graph: ir.Graph) -> Types:
    return {x: ir.TensorType(x.const_value.dtype) for x in graph.initializers.values()}


def types_of(model: ir.Model) -> Types:
    types: Types = {value: value.type for value in model.graph.inputs}

    def walk(graph: ir.Graph) -> None:
        types.update(weight_types(graph))
        for node in graph:
            for inner in subgraphs_of(node).values():
                types.update(formal_types(node, inner, types))
                walk(inner)
            types.update(
                zip(node.outputs, output_types(node, types, model.opset_imports), strict=True)
            )

    walk(model.graph)
    return types
