"""ONNX: exporting and running a repaired model, and block lists for converters."""

import collections
import importlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from .. import _C
from .._repair.repair import Call
from .._repair.rewrite import Runner
from .._torch_private.fx import pytree

# What goes into these too large comes out too large.
_PASSES_ON = {"Add", "Cast", "Expand", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def require(*packages: str) -> Any:
    """Returns the first."""
    try:
        return [importlib.import_module(package) for package in packages][0]  # noqa: RUF015
    except ImportError as error:
        raise _C.Error(f"ONNX needs {error.name}: pip install {' '.join(packages)}") from None


def _named_inputs(program: Any, call: Call) -> dict[str, Any]:
    if isinstance(program, ExportedProgram):
        specs = program.graph_signature.input_specs
        names = [spec.arg.name for spec in specs if spec.kind == InputKind.USER_INPUT]
        return dict(zip(names, pytree.tree_leaves(call), strict=True))
    named = {}
    for parameter, value in zip(program.forward.schema.arguments[1:], call[0], strict=True):
        leaves = pytree.tree_leaves(value)
        for index, leaf in enumerate(leaves):
            if leaf is not None:
                named[parameter.name if len(leaves) == 1 else f"{parameter.name}_{index}"] = leaf
    return named


def export(program: Any, calls: list[Call], path: Path) -> None:
    """Weights past protobuf's 2 GB go into files beside it."""
    if isinstance(program, ExportedProgram):
        exported = torch.onnx.export(program, dynamo=True, verbose=False)
        assert exported is not None
        exported.save(path)
        return
    # TorchScript does not say which sizes may vary, so those do that vary among the inputs.
    samples = [_named_inputs(program, call) for call in calls]
    varying = {
        name: {
            dim: f"{name}_{dim}"
            for dim, sizes in enumerate(zip(*(one[name].shape for one in samples), strict=True))
            if len(set(sizes)) > 1
        }
        for name, value in samples[0].items()
        if isinstance(value, torch.Tensor)
    }
    torch.onnx.export(
        program, calls[0][0], path, dynamo=False, input_names=list(samples[0]), dynamic_axes=varying
    )


def runner(path: Path, program: Any, arguments: Callable[[int], Call]) -> Runner:
    """Under onnx.reference: ONNX Runtime's CPU provider would compute in fp32, and hide a fault."""
    import numpy
    import onnx.reference

    model = onnx.load(path)
    evaluator = onnx.reference.ReferenceEvaluator(model)
    dtypes = {
        given.name: onnx.helper.tensor_dtype_to_np_dtype(given.type.tensor_type.elem_type)
        for given in model.graph.input
    }

    def call(number: int) -> list[torch.Tensor]:
        feeds = {}
        for name, value in _named_inputs(program, arguments(number)).items():
            if name in dtypes:  # NumPy has no bf16 of its own
                tensor = torch.as_tensor(value).cpu()
                array = (tensor.double() if tensor.is_floating_point() else tensor).numpy()
                feeds[name] = array.astype(dtypes[name])
        with numpy.errstate(all="ignore"):
            outputs: Any = evaluator.run(None, feeds)
        return [torch.from_numpy(numpy.array(output, numpy.float64)) for output in outputs]

    return call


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
    nodes = list(_nodes(_load(model).graph))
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

    blocked: set[str] = set()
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
    pending = [node for site in tight for node in nodes_at(site.scope, site.op)]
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
