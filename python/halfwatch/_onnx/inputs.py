"""Binds tensors to a graph's inputs, and says what it wants if they do not fit."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy
import onnx_ir as ir
import torch

from .. import _C
from .._repair.exported import read_tensors
from . import tensors
from .program import Values
from .types import tensor_dtype

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


def _text(dtype: ir.DataType, shape: Sequence[Any] | None) -> str:
    sizes = "" if shape is None else f"[{', '.join(map(str, shape))}]"
    return tensors.name_of(dtype) + sizes.replace("None", "?")


def _wanted(value: ir.Value) -> str:
    dtype = tensor_dtype(value.type)
    return f"{value.name}: {_text(dtype, value.shape) if dtype else value.type}"


def is_free(size: Any) -> bool:
    return not isinstance(size, int) or size < 0


class Inputs:
    def __init__(self, graph: ir.Graph) -> None:
        self._all = {value.name: value for value in graph.inputs}
        # One with an initializer may be given, and need not be.
        self.required = [value for value in graph.inputs if not value.is_initializer()]

    def refuse(self, cause: str) -> NoReturn:
        raise _C.Error(f"{cause}; the graph takes ({', '.join(map(_wanted, self.required))})")

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Values:
        bound: Values = {}
        self._add(bound, args, kwargs)
        return self._whole(bound)

    def _whole(self, bound: Values) -> Values:
        for value in self.required:
            if isinstance(value.type, ir.OptionalType):
                bound.setdefault(value, None)
            if value not in bound:
                self.refuse(f"input {value.name!r} is missing")
        return bound

    def _free(self, bound: Values) -> list[ir.Value]:
        return [value for value in self.required if value not in bound]

    def _add(self, bound: Values, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if len(args) > len(free := self._free(bound)):
            self.refuse(f"{len(bound) + len(args)} inputs are too many")
        named = [(value.name, arg) for value, arg in zip(free, args, strict=False)]
        for name, given in (*named, *kwargs.items()):
            if name not in self._all:
                self.refuse(f"there is no input {name!r}")
            if self._all[name] in bound:
                self.refuse(f"input {name!r} is given twice")
            bound[self._all[name]] = self._checked(self._all[name], given)

    def _checked(self, value: ir.Value, given: Any) -> Any:
        given = tensors.from_numpy(given)
        if (dtype := tensor_dtype(value.type)) is None:
            return given
        if isinstance(given, int | float):
            given = torch.tensor(given, dtype=tensors.TORCH_DTYPES.get(dtype))
        if not isinstance(given, torch.Tensor | numpy.ndarray):
            self.refuse(f"input {value.name!r} is a {type(given).__name__}, not a tensor")
        if isinstance(given, torch.Tensor) and not given.is_cpu:
            raise _C.Error(f"input {value.name!r} is on {given.device}; ONNX runs on the CPU")
        shape = given.shape if value.shape is None else value.shape
        fits = len(shape) == given.ndim and all(
            is_free(size) or size == other for size, other in zip(shape, given.shape, strict=True)
        )
        if not fits or tensors.dtype_of(given) != dtype:
            self.refuse(f"input {value.name!r} is {_text(tensors.dtype_of(given), given.shape)}")
        return given

    def _read(self, text: str, following: ir.Value | None) -> Any:
        """A file, a number for an input with no axes, or a shape to fill."""
        dtype = following and tensors.TORCH_DTYPES.get(following.dtype)
        if following is None or dtype is None or Path(text).exists():
            return read_tensors(text)
        if following.shape is not None and len(following.shape) == 0:
            with contextlib.suppress(ValueError, TypeError):
                return torch.tensor(json.loads(text), dtype=dtype)
        if (made := _C.made_up(text)) is None:
            return read_tensors(text)
        return made.to(dtype) if ":" not in text and dtype.is_floating_point else made

    def _unsigned(self, value: ir.Value | None, given: Any) -> Any:
        """The readers of files give int64 for these."""
        dtype = value and tensors.TORCH_DTYPES.get(value.dtype)
        return given.to(dtype) if dtype in _UNSIGNED and given.dtype == torch.int64 else given

    def read_calls(self, texts: Sequence[str]) -> list[dict[str, Any]]:
        """By name, for one call after another."""
        calls: list[Values] = [{}]
        for text in texts:
            if not self._free(calls[-1]) and calls[-1]:
                calls.append({})
            free = self._free(calls[-1])
            given = self._read(text, next(iter(free), None))
            try:
                if isinstance(given, Mapping):
                    named = {k: self._unsigned(self._all.get(k), x) for k, x in given.items()}
                    self._add(calls[-1], (), named)
                else:
                    args = given if isinstance(given, tuple) else (given,)
                    places = [*free, *[None] * len(args)]
                    self._add(calls[-1], list(map(self._unsigned, places, args)), {})
            except _C.Error as error:
                raise _C.Error(f"{text}: {error}") from None
        self._whole(calls[-1])
        return [{value.name: given for value, given in call.items() if value} for call in calls]
