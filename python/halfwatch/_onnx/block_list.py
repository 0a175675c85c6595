"""The nodes that an ONNX converter must leave in fp32."""

import collections
import os
import re
from collections.abc import Iterator
from typing import Any

import torch

from .. import _C
from .load import require

# What goes into these too large comes out too large.
_PASSES_ON = {"Add", "Cast", "Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# A large operand's last bits decide what these give.
_NEEDS_DIGITS = {"Sin", "Cos", "Tan", "Floor", "Ceil", "Round", "Mod", "Softmax", "Exp"}
_ON_THE_WAY = {"Add", "Sub", "Where", "Cast"}


def _namespace(node: Any) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == "namespace"), "")


def _origin(node: Any) -> tuple[str, str] | None:
    """The module and the op, from ": Model/norm: Norm/pow_1: aten.pow.Tensor_Scalar"."""
    if not (namespace := _namespace(node)):
        return None
    *modules, (_, op) = re.findall(r"(?:^|/)([^/]*?): ([^/]*)", namespace) or [("", "")]
    return modules[-1][0] if modules else "", "::".join(op.split(".")[:2]).removesuffix("_")


def _kind(site: _C.Site) -> tuple[str, str]:
    """The same in each layer, since the layer that makes an outlier depends on the input."""
    return re.sub(r"\b\d+\.", "*.", site.scope), site.op


def _is_non_finite(stats: _C.Stats | None) -> bool:
    return stats is not None and stats.nan + stats.pos_inf + stats.neg_inf > 0


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for inner in (attribute.g, *attribute.graphs):
                yield from _nodes(inner)


def _load(model: Any) -> Any:
    onnx = require("onnx")
    if isinstance(model, onnx.ModelProto):
        return model
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a path or an onnx.ModelProto, not {type(model).__name__}")
    try:
        return onnx.load(model, format="protobuf", load_external_data=False)
    except OSError as error:
        raise _C.Error(f"{model}: cannot read it: {error.strerror}") from None
    except Exception:
        raise _C.Error(f"{model}: it is truncated, or not an ONNX model") from None


def _positions(graph: Any) -> set[str]:
    """The nodes that compute with positions, on their way to an op that needs all their digits.

    fp16 counts exactly only to 2,048, and the forecast's inputs may have been short.
    """
    kinds = require("onnx").TensorProto
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    fixed = {weight.name for weight in graph.initializer}
    # For each value: the nodes that made it from integers and constants alone, and those through
    # which it was then added to data.
    counted: dict[str, set[str]] = {}
    added: dict[str, set[str]] = {}
    blocked: set[str] = set()
    for node in _nodes(graph):
        floats = [x for x in node.input if types.get(x) == kinds.FLOAT and x not in fixed]
        before = {node.name}.union(*(counted.get(x) or added.get(x, ()) for x in floats))
        integers = any(types.get(x) in (kinds.INT64, kinds.INT32) for x in node.input)
        makes_floats = any(types.get(x) == kinds.FLOAT for x in node.output)
        starts = node.op_type == "Range" or (node.op_type == "Cast" and integers)
        if len(before) > 1 and (
            node.op_type in _NEEDS_DIGITS or (node.op_type == "Cast" and not makes_floats)
        ):
            blocked |= before
        elif makes_floats and (starts or (floats and all(x in counted for x in floats))):
            counted.update(dict.fromkeys(node.output, before))
        elif len(before) > 1 and node.op_type in _ON_THE_WAY:
            added.update(dict.fromkeys(node.output, before))
        elif not floats and all(x in fixed for x in node.input if x):
            fixed.update(node.output)
    return blocked


def node_block_list(report: _C.Report, model: Any, *, margin_bits: float = 1) -> list[str]:
    """The names of the nodes that an ONNX converter must leave in fp32.

    `report` is from `forecast(..., model=module, narrow_casts=True)`, and `model` is the path or
    the ModelProto of that module's fp32 export.
    """
    if not report.target:
        raise _C.Error("node_block_list takes the report of a forecast, not of a watch")
    counts = report.counts
    if report.unobserved or counts.dropped_findings or counts.dropped_sites or not counts.observed:
        raise _C.Error(f"the forecast is not whole, so no list can be trusted:\n{report}")
    graph = _load(model).graph
    nodes = list(_nodes(graph))
    by_module = collections.defaultdict(list)
    readers = collections.defaultdict(list)
    for node in nodes:
        if origin := _origin(node):
            by_module[origin[0]].append((origin[1], node))
        for name in node.input:
            readers[name].append(node)
    if not by_module:
        raise _C.Error("the model's nodes name no modules; export it with dynamo=True")

    def nodes_at(scope: str, op: str) -> list[Any]:
        if scope not in by_module:
            raise _C.Error(
                f"the ONNX model has no node in {scope or 'the top level'!r}, where {op} needs "
                "fp32; give forecast the module that was exported, as model="
            )
        # The exporter may have written the op as others.
        same = [node for name, node in by_module[scope] if name == op.removesuffix("_")]
        return same or [node for _, node in by_module[scope]]

    blocked = _positions(graph)
    for finding in report.findings:
        # What is too large shows in the sites. What is too small is followed until it does harm.
        trail: list[_C.Finding | _C.OpRecord] = [finding, *finding.trail]
        for op in trail[:1] if finding.kind == "overflow" else trail:
            blocked.update(node.name for node in nodes_at(op.scope, op.op))
            if any(_is_non_finite(output.stats) for output in op.outputs):
                break
    # A value that does not fit must not be narrowed on its way to its readers either.
    kinds = {_kind(site) for site in report.sites if site.headroom < margin_bits}
    tight = [site for site in report.sites if _kind(site) in kinds]
    blamed = {(one.scope, one.op) for one in report.findings}  # such as the op that makes a mask
    tight += [site for site in report.sites if (site.scope, site.op) in blamed]
    blocked.update(node.name for site in tight for node in nodes_at(site.scope, site.op))
    # What is tight only inside an op, such as the squares of a norm, is no concern of its readers.
    most = torch.finfo(_C.dtype_named(report.target)).max / 2**margin_bits
    kinds = {_kind(site) for site in tight if max(site.stats.max, -site.stats.min) > most}
    pending = [
        node for site in tight if _kind(site) in kinds for node in nodes_at(site.scope, site.op)
    ]
    followed: set[str] = set()
    while pending:
        node = pending.pop()
        if node.name in followed:
            continue
        followed.add(node.name)
        for reader in (reader for name in node.output for reader in readers[name]):
            blocked.add(reader.name)
            if reader.op_type in _PASSES_ON:
                pending.append(reader)
    # One op may have become several nodes, as rsqrt does.
    blocked |= followed
    ops = {_namespace(node) or node.name for node in nodes if node.name in blocked}
    return [node.name for node in nodes if (_namespace(node) or node.name) in ops]
