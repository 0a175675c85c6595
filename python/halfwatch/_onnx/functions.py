"""The body of an op that ONNX defines by a function."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

import onnx


def has_body(schema: onnx.defs.OpSchema | None) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def _bind(nodes: Iterable[onnx.NodeProto], given: dict[str, onnx.AttributeProto]) -> None:
    for node in nodes:
        for attribute in list(node.attribute):
            if not (name := attribute.ref_attr_name):
                _bind(attribute.g.node, given)
            elif name in given and given[name].type:
                own = attribute.name
                attribute.CopyFrom(given[name])
                attribute.name = own
            else:
                node.attribute.remove(attribute)


def body_of(
    node: ir.Node,
    schema: onnx.defs.OpSchema,
    opsets: dict[str, int],
    types: Sequence[onnx.TypeProto],
) -> ir.Model | None:
    """Its inputs are the op's, absent ones too. None if the function is not for such a node."""
    call, opset = ir.serde.serialize_node(node), opsets.get(node.domain, 1)

    def newest(versions: Sequence[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if schema.has_context_dependent_function:
        text = schema.get_context_dependent_function_with_opset_version(
            newest(schema.context_dependent_function_opset_versions),
            call.SerializeToString(),
            [kind.SerializeToString() for kind in types],
        )
    else:
        text = schema.get_function_with_opset_version(newest(schema.function_opset_versions))
    function = onnx.FunctionProto.FromString(text)
    if not function.node:
        return None
    defaults = {name: one.default_value for name, one in schema.attributes.items()}
    _bind(function.node, defaults | {one.name: one for one in call.attribute})
    inputs = [onnx.ValueInfoProto(name=name) for name in function.input]
    for formal, kind in zip(inputs, types, strict=False):
        formal.type.CopyFrom(kind)
    made = {name for inner in function.node for name in inner.output}
    outputs = [
        onnx.ValueInfoProto(name=name)
        for name, wanted in zip(function.output, call.output, strict=False)
        if wanted and name in made
    ]
    graph = onnx.helper.make_graph(function.node, node.op_type, inputs, outputs)
    own = {one.domain: one.version for one in function.opset_import}
    model = ir.Model(ir.serde.deserialize_graph(graph), ir_version=onnx.IR_VERSION)
    model.opset_imports.update(opsets | own)
    return model
