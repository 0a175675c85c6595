"""Runs a graph's nodes as LibTorch ops, each under its own name and lines."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from .. import _C
from .._base.text import cause_of
from . import functions, ops, tensors
from .foreign import Foreign, key_of, type_of
from .nodes import (
    constant_of,
    describe,
    is_constant,
    label_of,
    lines_of,
    op_of,
    operands_of,
    subgraphs_of,
    weights_of,
)
from .types import schema_of, types_of

Values = dict[ir.Value | None, Any]
# Gets each node that has run, with its operands and results.
Hook = Callable[[ir.Node, Sequence[Any], Sequence[Any]], None]

# What torch and NumPy throw. Anything else is the user's own, from a callback.
_THROWN = (RuntimeError, IndexError, ValueError, TypeError, NotImplementedError, AttributeError)
_MAY_GROW_INSIDE = {"MatMul", "Mul", "Pow", "ReduceSum", "ReduceSumSquare", "Exp"}


@dataclasses.dataclass(slots=True)
class _Step:
    node: ir.Node
    inputs: tuple[ir.Value | None, ...]
    outputs: tuple[ir.Value, ...]
    place: _C.Place | None
    kernel: Callable[..., Any] | None
    fallback: Callable[..., Any]
    subgraphs: dict[str, ir.Graph]
    last_reads: list[ir.Value] = dataclasses.field(default_factory=list)

    def compute(self, args: list[Any], subgraphs: dict[str, ops.Subgraph]) -> Any:
        if self.kernel is not None:
            try:
                return self.kernel(*args, **subgraphs)
            except ops.Unmapped:
                pass
        return self.fallback(*args)


def _note_inner(node: ir.Node, _: Sequence[Any], results: Sequence[Any]) -> None:
    if node.op_type in _MAY_GROW_INSIDE and torch.is_tensor(results[0]):
        ops.inner(results[0])


class _Function:
    def __init__(self, node: ir.Node, owner: "Program", foreign: Foreign) -> None:
        self._node, self._types, self._foreign = node, owner.types, foreign
        self._opsets = owner.model.opset_imports
        self._bodies: dict[tuple[Any, ...], Program | None] = {}

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        node = self._node
        if (key := key_of(args)) not in self._bodies:
            schema = schema_of(node.domain, node.op_type, self._opsets.get(node.domain, 1))
            types = [type_of(x, self._types.get(v)) for x, v in zip(args, node.inputs, strict=True)]
            model = functions.body_of(node, schema, self._opsets, types)
            self._bodies[key] = model and Program(model, named=False)
        if (body := self._bodies[key]) is None:
            return self._foreign(*args)
        formal = body.model.graph.inputs
        made = iter(body.run(dict(zip(formal, (*args, *[None] * len(formal)))), _note_inner))  # noqa: B905
        return tuple(next(made, None) if value.name else None for value in node.outputs)


def constants_of(model: ir.Model) -> dict[ir.Value, Any]:
    nodes = filter(is_constant, model.graph.all_nodes())
    held = [*weights_of(model), *(node.outputs[0] for node in nodes)]
    return {value: tensors.read(constant_of(value)) for value in held}


class Program:
    def __init__(self, model: ir.Model, named: bool = True) -> None:
        """Raises Error for a graph that cannot run. Unless `named`, it runs inside a node."""
        self.model, self._named = model, named
        self.types = types_of(model)
        self.constants = constants_of(model)
        self._unknown: dict[str, ir.Node] = {}
        self._steps = {graph: self._compile(graph) for graph in model.graphs()}
        if self._unknown:
            listed = ", ".join(map(describe, self._unknown.values()))
            raise _C.Error(f"neither halfwatch nor ONNX Runtime's CPU provider can run {listed}")

    def __len__(self) -> int:
        return len(self._steps[self.model.graph])

    def _compile(self, graph: ir.Graph) -> list[_Step]:
        steps = [self._step(node) for node in graph if not is_constant(node)]
        last = {value: step for step in steps for value in step.outputs}
        for step in steps:
            last.update({value: step for value in operands_of(step.node) if value in last})
        for value in last.keys() - set(graph.outputs):
            last[value].last_reads.append(value)
        return steps

    def _step(self, node: ir.Node) -> _Step:
        opsets = self.model.opset_imports
        opset = opsets.get(node.domain, 1)
        kernel = ops.kernel_for(node, opset, self.types, self.constants)
        foreign = Foreign(node, self.types, opsets)
        has_body = functions.has_body(schema_of(node.domain, node.op_type, opset))
        if not (kernel or has_body or op_of(node) in self._unknown or foreign.exists()):
            self._unknown[op_of(node)] = node
        return _Step(
            node,
            tuple(node.inputs),
            tuple(node.outputs),
            _C.Place(label_of(node), lines_of(node), node.op_type) if self._named else None,
            kernel,
            _Function(node, self, foreign) if has_body else foreign,
            subgraphs_of(node),
        )

    def run(self, inputs: Values, hook: Hook | None = None) -> list[Any]:
        values: Values = {None: None, **self.constants, **inputs}
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self._run(self.model.graph, values, hook, ())

    def _run(
        self, graph: ir.Graph, values: Values, hook: Hook | None, formal: Sequence[Any]
    ) -> list[Any]:
        values.update(zip(graph.inputs, formal, strict=False))
        for step in self._steps[graph]:
            args = [values[value] for value in step.inputs]
            subgraphs = {
                name: ops.Subgraph(inner, functools.partial(self._run, inner, values, hook))
                for name, inner in step.subgraphs.items()
            }
            try:
                if step.place is None:
                    made = step.compute(args, subgraphs)
                else:
                    made = step.place.call(step.compute, args, subgraphs)
            except _THROWN as error:
                if type(error) not in _THROWN or step.place is None:
                    raise
                raise _C.Error(f"{describe(step.node)} threw: {cause_of(error)}") from error
            results = made if type(made) is tuple else (made,)
            values.update(zip(step.outputs, results, strict=False))
            if hook is not None:
                hook(step.node, args, results)
            for value in step.last_reads:
                values.pop(value, None)
            del args, made, results
        return [values[value] for value in graph.outputs]
