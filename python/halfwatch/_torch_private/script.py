"""TorchScript, which newer versions of torch still run but have no public functions for."""

from pathlib import Path
from typing import Any

import torch


def load(path: Path) -> Any:
    unit = torch._C.CompilationUnit()
    return wrap(torch._C.import_ir_module(unit, str(path), torch.device("cpu"), {}, False))  # type: ignore[call-arg]


def wrap(handle: Any) -> Any:
    return torch.jit._recursive.wrap_cpp_module(handle)


def handle_of(module: Any) -> Any:
    """The torch::jit::Module."""
    return module._c


def class_of(module: Any) -> Any:
    return module._c._type()
