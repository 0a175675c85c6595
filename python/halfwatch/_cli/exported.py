"""Runs an exported program op by op, under the module paths and lines that it was traced with."""

from pathlib import Path
from typing import Any

import torch

from .. import _C
from .._base.text import cause_of
from .._repair.exported import load, read_call
from .._torch_private.fx import pytree
from .._torch_private.nodes import lines_of, module_of
from .._watch.watch import Scope, run
from .conversion import Code

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_UNCAST = (
    "fp32 values were cast to {1} for {0}, which throws unless the source has such a cast under a "
    "test of the dtype; export it in {1}"
)


class _Interpreter(torch.fx.Interpreter):
    def run_node(self, n: torch.fx.Node) -> Any:
        return _C.Place(module_of(n), lines_of(n), "").call(super().run_node, n)


def _convert(values: Any, dtype: torch.dtype) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Returns the tensors that lost small values, each with its values from before."""
    lossy = []
    for value in pytree.tree_leaves(values):
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            if _C.loses_small_values(value, dtype):
                lossy.append((value, value.data))
            value.data = value.data.to(dtype)
    return lossy


def _watch(
    path: Path, input_files: list[str], dtype: str | None, options: dict[str, Any], paired: bool
) -> tuple[_C.Report, bool]:
    """Also returns whether the conversion had to guess at a cast."""
    program = load(path)
    module = program.module()
    inputs = read_call(program, input_files)
    lossy, code = [], None
    if dtype is not None:
        # Module.to would miss constants, which are plain attributes, and make complex tensors real.
        lossy = _convert(([vars(part) for part in module.modules()], inputs), DTYPES[dtype])
        code = Code(module, DTYPES[dtype], paired)
    interpreter = _Interpreter(module)
    interpreter.extra_traceback = False
    failures: list[Exception] = []

    @torch.no_grad()
    def call() -> Any:
        with Scope("--dtype"):
            for tensor, original in lossy:  # so that the watch judges what they lost
                tensor.copy_(original)
        try:
            return interpreter.run(*inputs, enable_io_processing=False)
        except Exception as error:
            failures.append(error)
            return None
        finally:
            if code and code.uncast:
                _C.declare_unobserved("--dtype", _UNCAST.format(code.uncast[0] or "an op", dtype))

    _, report = run(call, module, **options)
    if failures and not report.first:
        raise _C.Error(
            f"the program threw: {cause_of(failures[0])}; check the inputs' shapes and dtypes"
        )
    return report if dtype is None else _C.held_to(report, dtype), bool(code and code.guessed)


def watch_exported(
    path: Path, input_files: list[str], dtype: str | None, options: dict[str, Any]
) -> _C.Report:
    """Raises Error if the program throws for any other reason than a finding."""
    report, guessed = _watch(path, input_files, dtype, options, paired=False)
    if not (dtype and guessed and report.first):
        return report
    return _C.under_either(report, _watch(path, input_files, dtype, options, paired=True)[0], dtype)
