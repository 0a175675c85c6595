"""Values as a program holds them: a tensor, or an array where torch has no such dtype."""

import warnings
from typing import Any

import numpy
import onnx_ir as ir
import torch

_TORCH_NAMES = {
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "FLOAT8E4M3FN": "float8_e4m3fn",
    "FLOAT8E4M3FNUZ": "float8_e4m3fnuz",
    "FLOAT8E5M2": "float8_e5m2",
    "FLOAT8E5M2FNUZ": "float8_e5m2fnuz",
}
TORCH_DTYPES: dict[ir.DataType, torch.dtype] = {
    kind: getattr(torch, _TORCH_NAMES.get(kind.name, kind.name.lower()))
    for kind in ir.DataType
    if kind.name in _TORCH_NAMES or kind.name.endswith(("BOOL", "T8", "16", "32", "64", "128"))
}
ONNX_DTYPES = {dtype: kind for kind, dtype in TORCH_DTYPES.items()}
NARROW = (torch.float16, torch.bfloat16)
_BY_NUMPY = {kind.numpy(): dtype for kind, dtype in TORCH_DTYPES.items()}
_BITS = {1: (numpy.uint8, torch.uint8), 2: (numpy.int16, torch.int16)}
_SHORT_NAMES = {"FLOAT": "fp32", "DOUBLE": "fp64", "FLOAT16": "fp16", "BFLOAT16": "bf16"}


def name_of(kind: ir.DataType) -> str:
    name: str = kind.name
    return _SHORT_NAMES.get(name, name.lower())


def dtype_of(value: Any) -> ir.DataType:
    if isinstance(value, torch.Tensor):
        return ONNX_DTYPES[value.dtype]
    return ir.DataType.from_numpy(value.dtype)


def _is_in_numpy(dtype: torch.dtype) -> bool:
    return dtype != torch.bfloat16 and not (dtype.is_floating_point and dtype.itemsize == 1)


def from_numpy(value: Any) -> Any:
    """Shares the memory where it can. A list is a sequence."""
    if isinstance(value, list):
        return [from_numpy(item) for item in value]
    if not isinstance(value, numpy.ndarray | numpy.generic) or value.dtype not in _BY_NUMPY:
        return value
    array, dtype = (
        numpy.require(numpy.asarray(value), requirements=["C", "A"]),
        _BY_NUMPY[value.dtype],
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is read-only; no kernel writes to an operand
        if _is_in_numpy(dtype):  # which has two spellings of a 64-bit integer
            return torch.from_numpy(array.view(array.dtype.name))
        return torch.from_numpy(array.view(_BITS[array.itemsize][0])).view(dtype)


def to_numpy(value: Any) -> Any:
    if isinstance(value, list):
        return [to_numpy(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    tensor, dtype = value.detach().contiguous(), ONNX_DTYPES[value.dtype].numpy()
    if _is_in_numpy(value.dtype):
        return tensor.numpy()
    return tensor.view(_BITS[tensor.itemsize][1]).numpy().view(dtype)


def read(stored: ir.TensorProtocol) -> Any:
    if stored.dtype != ir.DataType.STRING:
        return from_numpy(stored.numpy())
    texts = [text.decode(errors="replace") for text in stored.string_data()]
    return numpy.array(texts, object).reshape(tuple(stored.shape))


def stored(tensor: torch.Tensor, name: str | None = None) -> ir.Tensor:
    return ir.Tensor(to_numpy(tensor), name=name)
