"""What a node is called, where in its model it is, and what it holds."""

import collections
import re
from collections.abc import Iterator
from typing import Any

import numpy
import onnx_ir as ir

from .. import _C
from .._torch_private.nodes import lines_in, lines_in_traceback

_LABEL, _CALLER = "label", "caller"
_PLAIN_CONSTANTS = {
    "value_float": "f4",
    "value_floats": "f4",
    "value_int": "i8",
    "value_ints": "i8",
}


def give_labels(model: ir.Model) -> None:
    """A node's name, if it has one of its own. Copies of the model keep the labels."""
    nodes = list(model.graph.all_nodes())
    names = collections.Counter(node.name for node in nodes)
    taken = collections.Counter(name for name, count in names.items() if count == 1)
    for node in nodes:
        label = node.name
        if not label or names[label] > 1:
            output = next((value.name for value in node.outputs if value.name), "")
            label = f"{label or node.op_type}:{output}"
            taken[label] += 1
            label += f"#{taken[label]}" if taken[label] > 1 else ""
        set_label(node, label)


def set_label(node: ir.Node, label: str) -> None:
    node.meta[_LABEL] = label


def cast_label(value: ir.Value, dtype: str) -> str:
    """Of a Cast that the file does not have."""
    return f"{value.name} (to {dtype})"


def label_of(node: ir.Node) -> str:
    label: str = node.meta.get(_LABEL) or node.name or node.op_type
    return label


def set_caller(node: ir.Node, name: str) -> None:
    """Of a node from a local function: the node of the file that called it."""
    node.meta[_CALLER] = name


def names_in_file(nodes: list[ir.Node]) -> list[str]:
    """By which a converter knows them. A part of a block list would mend nothing."""
    names = [node.meta.get(_CALLER, node.name) for node in nodes]
    if nameless := next((node for node, x in zip(nodes, names, strict=True) if not x), None):
        raise _C.Error(f"a block list needs names, and {describe(nameless)} has none")
    return list(dict.fromkeys(names))


def describe(node: ir.Node) -> str:
    return f"node '{label_of(node)}' ({op_of(node)})"


def op_of(node: ir.Node) -> str:
    """Such as "Pow" or "com.microsoft.Gelu"."""
    return f"{node.domain}.{node.op_type}".removeprefix(".")


def origin_of(node: ir.Node) -> tuple[str, str] | None:
    """The module and the op, from ": Model/norm: Norm/pow_1: aten.pow.Tensor_Scalar"."""
    if not (namespace := node.metadata_props.get("namespace")):
        return None
    *modules, (_, op) = re.findall(r"(?:^|/)([^/]*?): ([^/]*)", namespace) or [("", "")]
    return modules[-1][0] if modules else "", "::".join(op.split(".")[:2]).removesuffix("_")


def module_of(node: ir.Node) -> str:
    """Other exporters name a node by its path, as in "/block.0/norm/Pow"."""
    if origin := origin_of(node):
        return origin[0]
    return ".".join(filter(None, (node.name or "").split("/")[:-1]))


def lines_of(node: ir.Node) -> list[str]:
    if trace := node.metadata_props.get("pkg.torch.onnx.stack_trace"):
        return lines_in_traceback(trace)
    return lines_in(re.findall(r"^(.+?)\((\d+)\): ", node.doc_string or "", re.MULTILINE)[::-1])


def subgraphs_of(node: ir.Node) -> dict[str, ir.Graph]:
    attributes = node.attributes.values()
    return {one.name: one.value for one in attributes if one.type == ir.AttributeType.GRAPH}


def operands_of(node: ir.Node) -> Iterator[ir.Value]:
    """Its inputs, and all that its subgraphs read."""
    yield from filter(None, node.inputs)
    for graph in subgraphs_of(node).values():
        yield from graph.outputs
        for inner in graph:
            yield from operands_of(inner)


def weights_of(model: ir.Model) -> list[ir.Value]:
    return [value for graph in model.graphs() for value in graph.initializers.values()]


def is_constant(node: ir.Node) -> bool:
    return op_of(node) == "Constant"


def constant_of(value: ir.Value) -> Any:
    """The tensor of an initializer or a Constant node, or else None."""
    node = value.producer()
    if node is None or not is_constant(node):
        return value.const_value
    ((name, attribute),) = node.attributes.items()
    if name in _PLAIN_CONSTANTS:
        return ir.Tensor(numpy.array(attribute.value, _PLAIN_CONSTANTS[name]))
    if name == "value":
        return attribute.value
    return ir.StringTensor(numpy.char.encode(numpy.array(attribute.value)))
