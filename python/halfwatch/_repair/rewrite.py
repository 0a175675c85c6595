"""Reads an exported program for repair, runs it for the observer, and writes it converted."""

import copy
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from .. import _C
from .._base.text import as_utf8
from .._torch_private import fx
from .._torch_private.fx import pytree
from .._torch_private.nodes import lines_of, module_of
from .._watch.models import tensors_in
from .calls import call_of
from .edits import Editor
from .exponents import Call
from .sizes import MadeUp

Kind = _C.Graph.Kind
Runner = Callable[[int], list[torch.Tensor]]


def narrowed(values: Any, dtype: torch.dtype) -> Any:
    """A copy, with `dtype` in place of fp32."""

    def narrow(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().to(dtype if tensor.dtype == torch.float32 else None, copy=True)

    return pytree.tree_map_only(torch.Tensor, narrow, values)


def outputs_in(values: list[Any]) -> list[torch.Tensor]:
    """The tensors among them, and a tensor for each number and each array of numbers."""
    return [
        torch.tensor(value, dtype=torch.float64)
        if isinstance(value, float)
        else torch.as_tensor(value)
        for value in values
        if isinstance(value, torch.Tensor | int | float | complex)
        or getattr(getattr(value, "dtype", None), "kind", "O") in "biufc"
    ]


class Source:
    """An fp32 program, and the flat inputs of each call."""

    def __init__(
        self, program: ExportedProgram, calls: list[list[Any]], dtype: torch.dtype
    ) -> None:
        self.program, self._calls = program, calls
        self.made_up = MadeUp(program, calls, dtype)
        self.code = fx.flattened(program.graph_module)
        self.graph = _C.Graph()
        self.calls: list[Call] = []  # for each node of `graph`
        self._values: dict[Node, int] = {}
        # For each node of `graph`: the node, and for the output which of its values.
        self._places: list[tuple[Node, int | None]] = []
        signature = program.graph_signature
        placeholders = self.code.find_nodes(op="placeholder")
        self._specs = dict(zip(placeholders, signature.input_specs, strict=True))
        # A functional program returns what it would write into its buffers and inputs.
        named = {spec.target or spec.arg.name: node for node, spec in self._specs.items()}
        self._written = {
            position: named[spec.target]
            for position, spec in enumerate(signature.output_specs)
            if spec.kind.name.endswith("_MUTATION") and spec.target
        }
        for node in self.code.nodes:
            self._read(node)

    @functools.cached_property
    def _module(self) -> torch.nn.Module:
        return self.program.module()

    def _inputs(self, number: int) -> list[Any]:
        if number < len(self._calls):
            return self._calls[number]
        inputs = self.made_up.call(number - len(self._calls))
        fx.check_guards(self._module, inputs)
        return inputs

    def _add(self, node: Node, kind: "_C.Graph.Kind", args: list[Any], results: list[int]) -> None:
        leaves = [pytree.tree_leaves(arg) for arg in args]
        values = [
            [self._values[x] for x in some if isinstance(x, Node) and x in self._values]
            for some in leaves
        ]
        name = getattr(node.target, "__name__", node.name)
        op = fx.schema_of(node) if kind == Kind.op else name
        source = next(iter(lines_of(node)), "")
        self.graph.add_node(kind, op, module_of(node), source, values, results)
        self.calls.append(call_of(node, results))

    def _read(self, node: Node) -> None:
        if node.op == "output":
            self._read_output(node)
            return
        spec = self._specs.get(node)
        made = node.meta.get("val")
        if tensors_in(made) and not (spec and spec.kind == InputKind.TOKEN):
            external = spec is not None and spec.kind == InputKind.USER_INPUT
            name = as_utf8(spec.target if spec and spec.target else node.name)
            self._values[node] = self.graph.add_value(name, not torch.is_tensor(made), external)
        elif not any(operand in self._values for operand in node.all_input_nodes):
            return
        if spec is not None:
            kind = Kind.input if spec.kind == InputKind.USER_INPUT else Kind.weight
        elif fx.schema_of(node) is not None:
            kind = Kind.op
        else:
            kind = Kind.view if node.target is operator.getitem else Kind.opaque
        args = [] if spec else [fx.argument(node, key) for key in fx.keys_of(node)]
        self._add(node, kind, args, [self._values[node]] if node in self._values else [])
        self._places.append((node, None))

    def _read_output(self, node: Node) -> None:
        for position, value in enumerate(fx.argument(node, 0)):
            if isinstance(value, Node) and value in self._values:
                if target := self._written.get(position):
                    into = self._values[target]
                else:
                    into = self.graph.add_value(as_utf8(value.name), False, True)
                self._add(node, Kind.store, [value], [into])
                self._places.append((node, position))

    def _state(self, convert: Callable[[torch.Tensor, int], torch.Tensor]) -> dict[Node, Any]:
        """What the program holds, as `convert(tensor, value)` gives it. Tied weights stay tied."""
        held = {**self.program.constants, **self.program.state_dict}
        state, tied = {}, {}
        for node, spec in self._specs.items():
            if spec.kind == InputKind.USER_INPUT:
                continue
            old = state[node] = held[spec.target] if spec.target else torch.empty(0)
            if node not in self._values:
                continue
            key = (old.data_ptr(), old.shape, old.stride(), old.dtype)
            if key not in tied:
                tied[key] = convert(old.detach(), self._values[node])
            state[node] = tied[key]
        return state

    def observed(self, observer: _C.Observer) -> Runner:
        state = self._state(lambda tensor, _: tensor.clone())
        indices: dict[Node, list[int]] = {}
        for index, (node, _) in enumerate(self._places):
            indices.setdefault(node, []).append(index)
        places = self._places

        class Interpreter(torch.fx.Interpreter):
            def run_node(self, n: Node) -> Any:
                result = super().run_node(n)
                for index in indices.get(n, []):
                    if (position := places[index][1]) is not None:
                        observer.saw(index, [result[position]], [])
                        continue
                    args = (
                        []
                        if n.op == "placeholder"
                        else [fx.argument(n, key) for key in fx.keys_of(n)]
                    )
                    observer.saw(index, list(self.map_nodes_to_values(args, n)), [result])  # type: ignore[arg-type]
                return result

        def call(number: int) -> list[torch.Tensor]:
            given = iter(narrowed(self._inputs(number), torch.float32))
            inputs = [state[node] if node in state else next(given) for node in self._specs]
            interpreter = Interpreter(self.program.graph_module, graph=self.code)
            interpreter.extra_traceback = False
            with torch.no_grad():
                outputs = interpreter.run(*inputs, enable_io_processing=False)
            for position, node in self._written.items():
                if node in state:
                    state[node] = outputs[position].clone()
            specs = zip(outputs, self.program.graph_signature.output_specs, strict=True)
            return outputs_in(
                [value for value, spec in specs if spec.kind == OutputKind.USER_OUTPUT]
            )

        return call

    def runner(self, written: ExportedProgram, dtype: torch.dtype) -> Runner:
        module = written.module()

        def call(number: int) -> list[torch.Tensor]:
            args, kwargs = self.arguments(number, dtype)
            with torch.no_grad():
                return outputs_in(pytree.tree_leaves(module(*args, **kwargs)))

        return call

    def arguments(self, number: int, dtype: torch.dtype) -> Any:
        return self.program.call_spec.in_spec.unflatten(narrowed(self._inputs(number), dtype))

    def write(self, conversion: _C.Conversion) -> ExportedProgram:
        program = self.program
        code = torch.fx.Graph()
        copies: dict[Node, Node] = {}
        for node in self.code.nodes:
            copied = copies[node] = fx.copy_node(node, code, copies)
            if node in self._values and conversion.is_narrow(self._values[node]):
                copied.meta["val"] = fx.retyped(node.meta["val"], conversion.narrow)
                copied.meta.pop("tensor_meta", None)
        editor = Editor(
            code, conversion, {value: copies[node] for node, value in self._values.items()}
        )
        edits = zip(self._places, conversion.edits, self.calls, strict=True)
        for (node, position), edit, call in edits:
            editor.edit(copies[node], position, edit, call)
        outputs = fx.argument(code.output_node(), 0)
        code.output_node().meta.pop("val", None)

        signature = copy.deepcopy(program.graph_signature)
        for spec, value in zip(signature.output_specs, outputs, strict=True):
            if isinstance(value, Node):
                spec.arg = dataclasses.replace(spec.arg, name=value.name)
        state, constants = self._weights(conversion)
        written = ExportedProgram(
            program.graph_module,
            code,
            signature,
            state,
            program.range_constraints,
            copy.copy(program.module_call_graph),
            narrowed(program.example_inputs, conversion.narrow),
            constants,
            verifiers=program.verifiers,
        )
        fx.copy_guards(program, written)
        return written

    def _weights(self, conversion: _C.Conversion) -> tuple[dict[str, Any], dict[str, Any]]:
        state, constants = dict(self.program.state_dict), dict(self.program.constants)
        parameters: dict[torch.Tensor, torch.Tensor] = {}
        for node, value in self._state(conversion.stored).items():
            spec = self._specs[node]
            if spec.kind == InputKind.PARAMETER:
                value = parameters.setdefault(value, torch.nn.Parameter(value, requires_grad=False))
            if spec.target:
                (state if spec.target in state else constants)[spec.target] = value
        return state, constants
