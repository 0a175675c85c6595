"""The nodes that an ONNX converter must leave in fp32, from a forecast alone."""

import collections
import re

import onnx_ir as ir
import torch

from .. import _C
from . import ops
from .nodes import cast_label, constant_of, label_of, module_of, names_in_file, op_of, origin_of
from .types import FP32, tensor_dtype, types_of

_ON_THE_WAY = {"Add", "Sub", "Where", "Cast"}


def _like(node: ir.Node) -> str:
    return kernel.like if (kernel := ops.KERNELS.get(op_of(node))) else ""


def _passes_on(node: ir.Node) -> bool:
    """What goes into it too large comes out too large."""
    return node.op_type in ("Add", "Cast") or _like(node) == ops.VIEW


def _needs_digits(node: ir.Node) -> bool:
    """With no run at other sizes to show what grows, an exponential counts too."""
    return node.op_type in ("Softmax", "Exp") or _C.needs_digits(_like(node).partition(".")[0])


def _is_non_finite(stats: _C.Stats | None) -> bool:
    return stats is not None and stats.nan + stats.pos_inf + stats.neg_inf > 0


def _positions(model: ir.Model) -> set[ir.Node]:
    """The nodes that compute with positions, on their way to an op that needs all their digits.

    fp16 counts exactly only to 2,048, and the forecast's inputs may have been short.
    """
    types = {value: tensor_dtype(kind) for value, kind in types_of(model).items()}
    fixed = {value for value in types if constant_of(value) is not None}
    # For each value: the nodes that made it from integers and constants alone, and those through
    # which it was then added to data.
    counted: dict[ir.Value, set[ir.Node]] = {}
    added: dict[ir.Value, set[ir.Node]] = {}
    blocked: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        floats = [x for x in node.inputs if types.get(x) == FP32 and x not in fixed]
        before = {node}.union(*(counted.get(x) or added.get(x, set()) for x in floats))
        integers = any(types.get(x) in (ir.DataType.INT64, ir.DataType.INT32) for x in node.inputs)
        makes_floats = any(types.get(x) == FP32 for x in node.outputs)
        starts = node.op_type == "Range" or (node.op_type == "Cast" and integers)
        if len(before) > 1 and (
            _needs_digits(node) or (node.op_type == "Cast" and not makes_floats)
        ):
            blocked |= before
        elif makes_floats and (starts or (floats and all(x in counted for x in floats))):
            counted.update(dict.fromkeys(node.outputs, before))
        elif len(before) > 1 and node.op_type in _ON_THE_WAY:
            added.update(dict.fromkeys(node.outputs, before))
        elif not floats and all(x in fixed for x in node.inputs if x):
            fixed.update(node.outputs)
    return blocked


class _Places:
    """Finds the nodes of an op in a forecast, of the file itself or of the exported module."""

    def __init__(self, nodes: list[ir.Node], target: str) -> None:
        self._by_label = {label_of(node): [node] for node in nodes}
        self._by_module = collections.defaultdict(list)
        for node in nodes:
            if origin := origin_of(node):
                self._by_module[origin[0]].append((origin[1], node))
            for value in filter(None, node.inputs):  # a forecast's own casts stand for both sides
                sides = self._by_label.setdefault(cast_label(value, target), [])
                sides += filter(None, (value.producer(), node))

    def nodes_at(self, scope: str, op: str) -> list[ir.Node]:
        if op.startswith("onnx::"):
            return self._by_label.get(scope, [])
        if scope not in self._by_module:
            raise _C.Error(
                f"the ONNX model has no node in {scope or 'the top level'!r}, where {op} needs "
                "fp32; give forecast the module that was exported, as model="
            )
        # The exporter may have written the op as others.
        same = [node for name, node in self._by_module[scope] if name == op.removesuffix("_")]
        return same or [node for _, node in self._by_module[scope]]

    def kind_of(self, site: _C.Site) -> tuple[str, str]:
        """The same in each layer, since the layer that makes an outlier depends on the input."""
        nodes = self._by_label.get(site.scope, []) if site.op.startswith("onnx::") else []
        module = (nodes and module_of(nodes[0])) or site.scope
        return re.sub(r"\b\d+\.", "*.", module), site.op


def blocked_nodes(report: _C.Report, model: ir.Model, margin_bits: float) -> list[str]:
    nodes = list(model.graph.all_nodes())
    places = _Places(nodes, report.target)
    own = [site.scope for site in report.sites if site.op.startswith("onnx::")]
    if own and not any(places.nodes_at(scope, "onnx::") for scope in own):
        raise _C.Error("the forecast is of another ONNX model")
    if not own and not any(map(origin_of, nodes)):
        raise _C.Error("the model's nodes name no modules; export it with dynamo=True")

    def sharing_a_kind(sites: list[_C.Site], among: list[_C.Site]) -> list[_C.Site]:
        kinds = set(map(places.kind_of, sites))
        return [site for site in among if places.kind_of(site) in kinds]

    def nodes_of(sites: list[_C.Site]) -> list[ir.Node]:
        return [node for site in sites for node in places.nodes_at(site.scope, site.op)]

    blocked = _positions(model)
    for finding in report.findings:
        # What is too large shows in the sites. What is too small is followed until it does harm.
        trail: list[_C.Finding | _C.OpRecord] = [finding, *finding.trail]
        for op in trail[:1] if finding.kind == "overflow" else trail:
            blocked.update(places.nodes_at(op.scope, op.op))
            if any(_is_non_finite(output.stats) for output in op.outputs):
                break
    # A value that does not fit must not be narrowed on its way to its readers either.
    sites = report.sites
    tight = sharing_a_kind([site for site in sites if site.headroom < margin_bits], sites)
    blamed = {(one.scope, one.op) for one in report.findings}  # such as the op that makes a mask
    tight += [site for site in sites if (site.scope, site.op) in blamed]
    blocked.update(nodes_of(tight))
    # What is tight only inside an op, such as the squares of a norm, is no concern of its readers.
    most = torch.finfo(_C.dtype_named(report.target)).max / 2**margin_bits
    large = [site for site in tight if max(site.stats.max, -site.stats.min) > most]
    pending = nodes_of(sharing_a_kind(large, tight))
    followed: set[ir.Node] = set()
    while pending:
        if (node := pending.pop()) not in followed:
            followed.add(node)
            blocked.update(node.successors())
            pending += filter(_passes_on, node.successors())

    def source_op(node: ir.Node) -> object:
        """One op may have become several nodes, as rsqrt does."""
        return node.metadata_props.get("namespace") or node

    sources = set(map(source_op, blocked | followed))
    return names_in_file([node for node in nodes if source_op(node) in sources])
