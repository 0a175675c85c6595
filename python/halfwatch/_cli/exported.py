"""Runs an exported program op by op, under the module paths and lines that it was traced with."""

from pathlib import Path
from typing import Any

import torch

from .. import _C
from .._base.text import cause_of
from .._repair.exported import load, read_call
from .._torch_private.fx import asserts_dtype, pytree
from .._torch_private.nodes import lines_of, module_of
from .._watch.watch import run

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class _Interpreter(torch.fx.Interpreter):
    def run_node(self, n: torch.fx.Node) -> Any:
        # These assert the dtypes seen at export, which --dtype changes on purpose.
        if asserts_dtype(n):
            return None
        _C.override_lines(lines_of(n) or ["?"])
        try:
            return _C.call_in_module(module_of(n), super().run_node, (n,), {})
        finally:
            _C.override_lines([])


def _convert(module: torch.nn.Module, inputs: list[Any], dtype: torch.dtype) -> None:
    """Module.to would miss constants, which are plain attributes, and make complex tensors real."""
    held = pytree.tree_leaves([vars(part) for part in module.modules()])
    for value in (*held, *inputs):
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            value.data = value.data.to(dtype)


def watch_exported(
    path: Path, input_files: list[str], dtype: str | None, options: dict[str, Any]
) -> _C.Report:
    """Raises Error if the program throws for any other reason than a finding."""
    program = load(path)
    module = program.module()
    inputs = read_call(program, input_files)
    if dtype is not None:
        _convert(module, inputs, DTYPES[dtype])
    interpreter = _Interpreter(module)
    interpreter.extra_traceback = False
    failures: list[Exception] = []

    def call() -> Any:
        try:
            with torch.no_grad():
                return interpreter.run(*inputs, enable_io_processing=False)
        except Exception as error:
            failures.append(error)
            return None

    _, report = run(call, module, **options)
    if failures and not report.first:
        raise _C.Error(
            f"the program threw: {cause_of(failures[0])}; check the inputs' shapes and dtypes"
        )
    return report if dtype is None else _C.held_to(report, dtype)
