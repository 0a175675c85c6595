"""Writes the repaired model. See docs/fixing.md."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.export import ExportedProgram

from .. import _C
from .._torch_private import script
from .._torch_private.frames import eagerly
from .._watch.graph_model import GraphModel, graphs_in
from . import exported, scales
from .eager import repair_module
from .profile import Call
from .rewrite import Runner, Source, narrowed

Program = TypeVar("Program", bound=torch.nn.Module | ExportedProgram)
NEEDS_A_GRAPH = (
    "repair: rescaling takes an exported program or an ONNX model; use torch.export.export first"
)


class ScriptRepair:
    def __init__(
        self,
        model: Any,
        calls: list[Call],
        dtype: torch.dtype,
        options: _C.RepairOptions,
        unfused: bool,
    ) -> None:
        self._repair = _C.ScriptRepair(script.handle_of(model), calls, dtype, options, unfused)
        self._calls, self._dtype = calls, dtype
        self.search = self._repair.search

    def write(self) -> Any:
        return script.wrap(self._repair.write())

    def arguments(self, number: int) -> Call:
        return cast(Call, narrowed(self._calls[number], self._dtype))


class ExportedRepair:
    def __init__(
        self,
        program: ExportedProgram,
        calls: list[list[Any]],
        dtype: torch.dtype,
        options: _C.RepairOptions,
        unfused: bool,
        rescale: bool,
    ) -> None:
        _C.check_repair(dtype, options, len(calls))
        source = self._source = Source(program, calls, dtype)
        self._dtype = dtype
        self.search = _C.Repair(
            source.graph,
            len(calls),
            source.made_up.limits,
            source.made_up.free_sizes,
            source.made_up.beyond_limits,
            source.observed,
            lambda conversion: source.runner(source.write(conversion), dtype),
            dtype,
            options,
            unfused,
            scales.solver(source.calls) if rescale else None,
        )

    def write(self) -> ExportedProgram:
        return self._source.write(self.search.conversion)

    def runner(self, written: ExportedProgram) -> Runner:
        return self._source.runner(written, self._dtype)

    def arguments(self, number: int) -> Call:
        return cast(Call, self._source.arguments(number, self._dtype))


def _calls(inputs: Sequence[Any]) -> list[Call]:
    if not isinstance(inputs, list | tuple) or not all(
        isinstance(call, tuple | Mapping) for call in inputs
    ):
        raise TypeError(
            "inputs must be a list with a tuple of arguments, or a dict of them, for each call: "
            "[(x1,), (x2,)]"
        )
    return [((), dict(call)) if isinstance(call, Mapping) else (call, {}) for call in inputs]


@eagerly
def repair(
    program: Program,
    inputs: Sequence[tuple[Any, ...] | Mapping[str, Any]],
    dtype: torch.dtype = torch.float16,
    *,
    tolerance: float = 0.01,
    margin_bits: float = 1,
    rescale: bool = False,
    progress: Callable[[str], None] | None = None,
) -> tuple[Program, _C.Plan]:
    """A copy of an fp32 program in `dtype`, with casts around what must stay in fp32, and its plan.

    `program` is an eager module, TorchScript, an ExportedProgram or what `load_onnx` returns, and
    `inputs` has the arguments of several calls. Raises Error unless the copy is within `tolerance`
    of the original on each. With `rescale`, the values of an exported program or an ONNX model are
    scaled by powers of two, so that they need no fp32.
    """
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    options = _C.RepairOptions(tolerance, margin_bits, progress)
    found: ScriptRepair | ExportedRepair
    if isinstance(program, ExportedProgram):
        calls = [exported.flat_inputs(program, *call) for call in _calls(inputs)]
        found = ExportedRepair(program, calls, dtype, options, unfused=False, rescale=rescale)
    elif isinstance(program, GraphModel):
        fixed, plan = program.repaired(_calls(inputs), dtype, options, rescale)
        return cast(Program, fixed), plan
    elif rescale and isinstance(program, torch.nn.Module):
        raise _C.Error(NEEDS_A_GRAPH)
    elif isinstance(program, torch.jit.ScriptModule):
        found = ScriptRepair(program, _calls(inputs), dtype, options, unfused=False)
    elif isinstance(program, torch.nn.Module):
        if graphs_in(program):
            raise _C.Error("repair: it holds an ONNX model; repair that by itself")
        _C.check_repair(dtype, options, len(given := _calls(inputs)))
        fixed, plan = repair_module(program, given, dtype, tolerance, margin_bits, progress)
        return cast(Program, fixed), plan
    else:
        raise TypeError(
            f"repair takes a torch.nn.Module or an ExportedProgram, not {type(program).__name__}; "
            "of a pipeline, repair each module"
        )
    found.search.check()
    return cast(Program, found.write()), found.search.plan
