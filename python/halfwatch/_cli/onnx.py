"""The commands for an ONNX file."""

import argparse
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .. import _C
from .._base.files import staged
from .._base.text import cause_of
from .._onnx.api import load_onnx, require
from .._watch.remedy import compare, forecast
from .._watch.watch import run

COMMANDS = ("run", "forecast", "compare")
PATIENCE = 1  # seconds, before a terminal shows progress


def is_onnx(word: str | Path) -> bool:
    return str(word).lower().endswith(".onnx")


def _load(path: Path, accumulate: str | None) -> Any:
    return load_onnx(path, accumulate=_C.dtype_named(accumulate or "fp32"))


@contextlib.contextmanager
def _progress(model: Any) -> Iterator[Callable[[], None]]:
    """Yields what to call before each run of the model."""
    tqdm = require("tqdm").tqdm
    with tqdm(desc="halfwatch", unit=" nodes", delay=PATIENCE, leave=False, disable=None) as bar:
        if not bar.disable:
            model.hook = lambda *_: bar.update()

        def start() -> None:
            bar.total = bar.n + len(model.program)

        yield start


def examine(
    command: str, chosen: argparse.Namespace, files: list[str], options: dict[str, Any]
) -> _C.Report:
    """Raises Error if a node throws for any other reason than a finding."""
    dtype = _C.dtype_named(chosen.dtype) if chosen.dtype else None
    model = _load(chosen.program, chosen.accumulate)
    torch.manual_seed(0)
    calls = model.inputs.read_calls(files)
    if dtype and command != "forecast":
        model.to(dtype)
    try:
        with _progress(model) as start:

            def call() -> list[Any]:
                return [start() or model(**inputs) for inputs in calls]

            if command == "forecast":
                return forecast(call, dtype or torch.float16, model, **options)
            if command == "compare":
                report = compare(call, model, tolerance=chosen.tolerance, **options)
            else:
                report = run(call, model, **options)[1]
    except _C.Error:
        if not (report := _C.last_report()).first:
            raise
    return _C.held_to(report, chosen.dtype) if dtype else report


def _complaint(path: Path) -> str:
    try:
        require("onnx").checker.check_model(path, full_check=True)
    except Exception as error:
        return cause_of(error)
    return ""


def repair(chosen: argparse.Namespace, files: list[str], options: _C.RepairOptions) -> _C.Plan:
    model = _load(chosen.model, chosen.accumulate)
    from .._onnx.files import check_target, read, write
    from .._onnx.repair import OnnxRepair

    torch.manual_seed(0)
    calls = [((), call) for call in model.inputs.read_calls(files)]
    written = {chosen.output.resolve(), Path(chosen.json).resolve()}
    if overwritten := written & model.file.data_files:
        raise _C.Error(f"that would overwrite {overwritten.pop()}, which has the model's weights")
    accumulate = _C.dtype_named(chosen.accumulate or "fp32")
    with staged(chosen.output) as stage:
        check_target(model.file, stage.target)
        dtype = _C.dtype_named(chosen.dtype)
        found = OnnxRepair(model.file, calls, dtype, options, accumulate, chosen.rescale)
        if found.search.plan.verified:
            write(found.write(), stage.path, stage.target)
            # ONNX Runtime's own ops and unsorted nodes are common, and the checker takes neither.
            if (complaint := _complaint(stage.path)) and not _complaint(chosen.model):
                raise _C.Error(f"{chosen.model}: its repair would not be valid: {complaint}")
            found.search.verify(found.runner(read(stage.path).model), "the written model")
        if found.search.plan.verified:
            stage.keep()
    return found.search.plan
