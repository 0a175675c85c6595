"""An ONNX file as a module."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from .. import _C
from .._base.files import staged
from .._base.text import as_utf8
from .._repair.profile import Call
from .._torch_private.dispatch import unwatched
from .._torch_private.frames import not_compiled
from .._torch_private.modules import ConvertsItself, hold
from .._watch.graph_model import GraphModel
from . import files, ops, tensors
from .inputs import Inputs
from .nodes import describe
from .program import Hook, Program
from .repair import OnnxRepair
from .retype import Layout, retype
from .types import FLOATS


class OnnxModel(GraphModel, ConvertsItself):
    """What `load_onnx` returns."""

    def __init__(self, file: files.File, accumulate: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.hook: Hook | None = None
        self._accumulate = accumulate
        self._use(file, None)
        self.eval()

    def _use(self, file: files.File, converted: torch.dtype | None) -> None:
        with unwatched():
            self.program = Program(file.model)
        self.file, self.inputs, self._converted = file, Inputs(file.model.graph), converted
        weights = self.program.constants.items()
        hold(self, {as_utf8(value.name): x for value, x in weights if torch.is_tensor(x)})

    def __deepcopy__(self, _: object) -> "OnnxModel":
        copy = OnnxModel(self.file, self._accumulate)  # nothing writes to the graph
        copy._converted = self._converted
        return copy

    def _taken(self, name: str | None, given: Any) -> Any:
        """The caller of a converted model may have converted its inputs too."""
        if getattr(given, "dtype", None) is not self._converted or self._converted is None:
            return given
        wanted = next((x.dtype for x in self.inputs.required if x.name == name), None)
        return given.to(tensors.TORCH_DTYPES[wanted]) if wanted in FLOATS else given

    @not_compiled
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._converted is not None:
            names = [value.name for value in self.inputs.required] + [None] * len(args)
            args = tuple(map(self._taken, names, args))
            kwargs = {name: self._taken(name, given) for name, given in kwargs.items()}
            self._declare_unconverted()
        bound = self.inputs.bind(args, kwargs)
        previous = ops.accumulator.set(self._accumulate)
        try:
            outputs = self.program.run(bound, self.hook)
        finally:
            ops.accumulator.reset(previous)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _declare_unconverted(self) -> None:
        unknown = (x for x, kind in self.program.types.items() if kind is None and x.name)
        if node := next(filter(None, (value.producer() for value in unknown)), None):
            _C.declare_unobserved(
                as_utf8(describe(node)),
                "the file does not give the dtype of its result, so what follows is not converted",
            )

    def convert(self, dtype: torch.dtype) -> None:
        if tensors.ONNX_DTYPES.get(dtype) not in FLOATS:
            raise _C.Error(f"an ONNX model can be converted to fp16, bf16 or fp32, not to {dtype}")
        with unwatched():
            model = retype(self.file.model, Layout(tensors.ONNX_DTYPES[dtype]))
        self._use(files.File(model, self.file.data_files), dtype)

    @contextlib.contextmanager
    def converted(self, dtype: torch.dtype) -> Iterator[None]:
        before = self.file, self._converted
        try:
            self.convert(dtype)
            yield
        finally:
            self._use(*before)

    def repaired(
        self, calls: list[Call], dtype: torch.dtype, options: _C.RepairOptions, rescale: bool
    ) -> tuple["OnnxModel", _C.Plan]:
        found = OnnxRepair(self.file, calls, dtype, options, self._accumulate, rescale)
        found.search.check()
        return OnnxModel(found.write(), self._accumulate), found.search.plan

    def save(self, path: str | os.PathLike[str]) -> None:
        with staged(Path(path)) as stage:
            files.write(self.file, stage.path, stage.target)
            stage.keep()
