"""`halfwatch repair`, where it needs Python: for an exported program, and for ONNX."""

import argparse
import sys
import warnings
from pathlib import Path

import torch

from .. import _C
from .._base.files import staged
from .._base.text import cause_of
from .._onnx import export
from .._onnx.api import require
from .._repair import exported
from .._repair.repair import NEEDS_A_GRAPH, ExportedRepair, ScriptRepair
from .._torch_private import script
from . import flags, onnx


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="model.onnx; or in fp32, TorchScript or an exported model.pt2")
    add("inputs", nargs="*", help="the arguments of one call after another")
    flags.add(parser, "--dtype", default="fp16", help="fp16 (default) or bf16")
    flags.add(parser, "--input", default=[])
    flags.add(parser, "--output", type=Path, required=True)
    flags.add(parser, "--tolerance", default=0.01)
    flags.add(parser, "--margin-bits", default=1)
    flags.add(parser, "--rescale")
    flags.add(parser, "--json", default="")
    flags.add(parser, "--accumulate", choices=("fp32", "fp16"))


def _search(
    chosen: argparse.Namespace, files: list[str], options: _C.RepairOptions
) -> tuple[ExportedRepair | ScriptRepair, int]:
    dtype = _C.dtype_named(chosen.dtype)
    to_onnx = onnx.is_onnx(chosen.output)
    if chosen.model.suffix == ".pt2":
        program = exported.load(chosen.model)
        calls = exported.read_calls(program, files)
        return ExportedRepair(program, calls, dtype, options, to_onnx, chosen.rescale), len(calls)
    if chosen.rescale:
        raise _C.Error(NEEDS_A_GRAPH)
    try:
        model = script.load(chosen.model).eval()
    except Exception as error:
        raise _C.Error(
            f"{chosen.model}: it is not TorchScript or a .pt2 program ({cause_of(error)})"
        ) from None
    given = _C.read_calls(script.handle_of(model), files)
    return ScriptRepair(model, [(call, {}) for call in given], dtype, options, to_onnx), len(given)


def repair_file(chosen: argparse.Namespace) -> _C.Plan:
    """Writes the output only if the plan that it returns is verified."""
    output: Path = chosen.output
    if not chosen.model.is_file():
        raise _C.Error(f"{chosen.model}: there is no such file")
    if chosen.input and chosen.inputs:
        raise _C.Error("give all the inputs with --input, or none, so that they have an order")
    if onnx.is_onnx(chosen.model) and not onnx.is_onnx(output):
        raise _C.Error(f"-o: an ONNX model is written as .onnx, not as {output}")
    if output.suffix != ".pt2" and not onnx.is_onnx(output):
        raise _C.Error(f"-o: an exported program is written as .pt2 or .onnx, not as {output}")
    files = chosen.input or chosen.inputs
    _C.check_repair_outputs(output, chosen.json, [str(chosen.model), *files])
    options = _C.RepairOptions(
        chosen.tolerance, chosen.margin_bits, lambda line: print(line, file=sys.stderr)
    )
    if onnx.is_onnx(chosen.model):
        return onnx.repair(chosen, files, options)
    if chosen.accumulate:
        raise _C.Error("--accumulate is for ONNX models")
    if onnx.is_onnx(output):
        require("onnx", "onnxscript")

    found, count = _search(chosen, files, options)
    if not found.search.plan.verified:
        return found.search.plan
    fixed = found.write()
    with staged(output) as stage, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's, about its own internals
        if onnx.is_onnx(output):
            try:
                export.export(
                    fixed,
                    [found.arguments(i) for i in range(count)],
                    _C.dtype_named(chosen.dtype),
                    stage.path,
                    chosen.rescale,
                )
                runner = export.runner(stage.path, fixed, found.arguments)
            except Exception as error:
                cause = cause_of(error.__cause__ or error)
                raise _C.Error(f"{chosen.model}: it cannot be exported to ONNX: {cause}") from None
        else:
            assert isinstance(found, ExportedRepair)
            torch.export.save(fixed, stage.path)
            runner = found.runner(exported.load(stage.path))
        found.search.verify(runner, "the written model")
        if found.search.plan.verified:
            stage.keep()
    return found.search.plan
