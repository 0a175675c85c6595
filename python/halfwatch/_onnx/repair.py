"""Repairs an ONNX graph. The library chooses what stays in fp32."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch

import onnx

from .. import _C
from .._base.text import as_utf8, cause_of
from .._repair.profile import Call
from .._repair.rewrite import Runner
from .._watch.models import tensors_in
from . import files, ops, tensors
from .chosen import Chosen
from .export import BF16_OPSET
from .inputs import Inputs
from .nodes import is_constant, label_of, names_in_file, op_of
from .program import Program, Values, constants_of
from .retype import Layout, retype
from .roots import divide_by_roots
from .sizes import Growing
from .source import Source
from .types import BODIES, FLOATS, FP32, tensor_dtype

_FIRST_WITH_BF16 = 13


def _check_weights(model: ir.Model) -> None:
    """A converter turns what does not fit into Inf, or into the largest value."""
    for value, weight in constants_of(model).items():
        if getattr(weight, "dtype", None) is not torch.float16 or weight.numel() < 2:
            continue
        size, most = weight.abs(), torch.finfo(weight.dtype).max
        is_mask = ((weight == 0) | (weight <= -most)).all()
        if not is_mask and not (size < most).all():
            raise _C.Error(
                f"repair: the weight {value.name!r} did not survive its conversion to fp16, in "
                f"which it has {size.max().item():g}; give the fp32 original"
            )


def _with_bf16(file: files.File) -> files.File:
    if file.model.opset_imports.get("", BF16_OPSET) >= _FIRST_WITH_BF16:
        return file
    try:
        proto = ir.serde.serialize_model(file.model)
        model = files.graph_of(onnx.version_converter.convert_version(proto, BF16_OPSET))
    except Exception as error:
        raise _C.Error(
            f"repair: its opset has no bf16, and ONNX cannot upgrade it: {cause_of(error)}"
        ) from None
    return files.File(model, file.data_files)


@contextlib.contextmanager
def _repeatable(seed: int, accumulate: torch.dtype) -> Iterator[None]:
    state, previous = torch.get_rng_state(), ops.accumulator.set(accumulate)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(state)
        ops.accumulator.reset(previous)


class OnnxRepair:
    def __init__(
        self,
        file: files.File,
        calls: list[Call],
        dtype: torch.dtype,
        options: _C.RepairOptions,
        accumulate: torch.dtype,
        rescale: bool,
    ) -> None:
        _C.check_repair(dtype, options, len(calls))
        if rescale:
            file = files.File(divide_by_roots(file.model.clone()), file.data_files)
        self._file = file = _with_bf16(file) if dtype == torch.bfloat16 else file
        self._accumulate = accumulate
        inputs = Inputs(file.model.graph)
        bound = [inputs.bind(*call) for call in calls]
        self._calls = [{value.name: x for value, x in call.items() if value} for call in bound]
        self._growing = Growing(file.model.graph, self._calls, dtype)
        _check_weights(file.model)
        self._wide = Program(retype(file.model, Layout(FP32), edges=FP32))
        self._source = Source(file.model, self._wide, tensors.ONNX_DTYPES[dtype], rescale)
        self.search = _C.Repair(
            self._source.graph,
            len(calls),
            [],
            as_utf8(self._growing.free_sizes),
            True,
            lambda observer: self._runner(self._wide, self._source.observed(observer)),
            lambda conversion: self.runner(self._written(conversion)),
            dtype,
            options,
            True,
            self._source.solver() if rescale else None,
        )
        if self.search.plan.verified and not rescale:  # no converter would rescale
            self._list_blocked()

    def _runner(self, program: Program, run: Callable[[Values], list[Any]]) -> Runner:
        formal = {value.name: value for value in program.model.graph.inputs}

        def copied(name: str, given: Any) -> Any:
            if torch.is_tensor(given) and formal[name].dtype in FLOATS:
                return given.detach().to(tensors.TORCH_DTYPES[formal[name].dtype], copy=True)
            return given

        def call(number: int) -> list[torch.Tensor]:
            step = number - len(self._calls)
            given = self._calls[number] if step < 0 else self._growing.call(step)
            with _repeatable(number, self._accumulate):
                return tensors_in(run({formal[k]: copied(k, x) for k, x in given.items()}))

        return call

    def runner(self, model: ir.Model) -> Runner:
        program = Program(model)
        return self._runner(program, program.run)

    def _written(self, conversion: _C.Conversion) -> ir.Model:
        return retype(self._file.model, Chosen(self._source, conversion))

    def write(self) -> files.File:
        return files.File(self._written(self.search.conversion), self._file.data_files)

    def _list_blocked(self) -> None:
        """A converter narrows all that is not listed, so what leads to a wide node counts too."""
        chosen = Chosen(self._source, self.search.conversion)
        nodes = {label_of(node): node for node in self._file.model.graph.all_nodes()}
        wide: set[str] = set()
        kept = {entry.scope for entry in self.search.plan.entries}

        def is_needed(value: ir.Value) -> bool:
            """To move a float and then round it gives the same as to round it first."""
            if tensor_dtype(self._wide.types[value]) != FP32:
                return True
            return any(label_of(reader) in wide for reader in value.consumers())

        graph = self._wide.model.graph
        for node in reversed(list(graph.all_nodes())):
            label = label_of(node)
            if is_constant(node):
                is_wide = tensor_dtype(self._wide.types[node.outputs[0]]) == FP32
                is_wide &= is_needed(node.outputs[0])
            else:
                is_wide = label in self._source.entries and chosen.dtype_of(node) == FP32
                is_wide &= (
                    as_utf8(label) in kept
                    or node.graph is not graph  # which no input may have taken
                    or any(x.is_graph_output() or is_needed(x) for x in node.outputs if x.name)
                )
            if is_wide:
                wide.add(label)
        blocked = [node for x, node in nodes.items() if x in wide and op_of(node) not in BODIES]
        try:
            self.search.set_block_list(as_utf8(names_in_file(blocked)))
        except _C.Error as error:
            self.search.warn(str(error))
