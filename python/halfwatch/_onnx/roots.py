"""Exporters write x * rsqrt(v) as x * (1 / Sqrt(v)). In fp16 that rounds a row's factor twice, and
unlike the rounding of its elements, that does not average out."""

import onnx_ir as ir

from .nodes import constant_of, op_of


def _root_under(node: ir.Node) -> ir.Value | None:
    """The square root whose reciprocal it takes."""
    if op_of(node) == "Div":
        one = None if node.inputs[0].is_graph_input() else constant_of(node.inputs[0])
        if one is None or len(one.shape) > 0 or one.numpy() != 1:
            return None
    elif op_of(node) != "Reciprocal":
        return None
    root = node.inputs[-1]
    return root if root.producer() and op_of(root.producer()) == "Sqrt" else None


def _remove(value: ir.Value) -> None:
    if value.uses() or value.is_graph_output():
        return
    if node := value.producer():
        node.graph.remove(node, safe=True)
    else:
        del value.graph.initializers[value.name]


def divide_by_roots(model: ir.Model) -> ir.Model:
    """In place."""
    for node in list(model.graph.all_nodes()):
        if (root := _root_under(node)) is None:
            continue
        (inverse,), numerators = node.outputs, node.inputs[:-1]
        for reader, position in list(inverse.uses()):
            if op_of(reader) == "Mul" and (other := reader.inputs[1 - position]) is not inverse:
                reader.op_type = "Div"
                reader.replace_input_with(0, other)
                reader.replace_input_with(1, root)
        for value in (inverse, *numerators):
            _remove(value)
    return model
