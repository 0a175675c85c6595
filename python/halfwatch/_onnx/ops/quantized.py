"""Between floats and quantised integers. Ops on those integers alone need no kernel here."""

from typing import Any

import numpy
import onnx_ir as ir
import torch
from torch import Tensor

from ..tensors import TORCH_DTYPES
from .linear import matmul
from .table import op, require


def _numbers(x: Any) -> Tensor:
    """In fp32, from any dtype that ONNX stores."""
    return x.float() if isinstance(x, Tensor) else torch.from_numpy(x.astype(numpy.float32))


def _along(values: Tensor, x: Any, axis: int, block_size: int) -> Tensor:
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    if values.numel() == 1:
        return values.reshape(())
    return values.reshape([-1] + [1] * (x.ndim - 1 - axis % x.ndim))


@op("DequantizeLinear com.microsoft.DequantizeLinear", "mul.Tensor", any_dtype=True)
def dequantize(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = TORCH_DTYPES[ir.DataType(output_dtype)] if output_dtype else scale.dtype
    y = _numbers(x)
    if zero is not None:
        y = y - _along(_numbers(zero), x, axis, block_size)
    return (y * _along(_numbers(scale), x, axis, block_size)).to(dtype)


@op("QuantizeLinear com.microsoft.QuantizeLinear", "div.Tensor")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = TORCH_DTYPES[ir.DataType(output_dtype or ir.DataType.UINT8)]
    y = (x.float() / _along(scale.float(), x, axis, block_size)).round()
    if zero is not None:
        dtype, y = zero.dtype, y + _along(zero.float(), x, axis, block_size)
    return y.clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max).to(dtype)


def _unpacked(packed: Tensor, rows: int, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return ((packed.reshape(rows, -1, 1) >> shifts) & ((1 << bits) - 1)).flatten(1)


@op("com.microsoft.MatMulNBits")
def matmul_of_packed(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: int = 4,
    block_size: int,
) -> Tensor:
    require(groups is None and bits in (2, 4, 8))
    blocks = scales.numel() // N
    levels = _unpacked(packed, N, bits).reshape(N, blocks, block_size).to(x.dtype)
    if zeros is None:
        levels = levels - 2 ** (bits - 1)
    else:
        zeros = _unpacked(zeros, N, bits) if zeros.dtype == torch.uint8 else zeros.reshape(N, -1)
        levels = levels - zeros[:, :blocks, None]
    y = matmul(x, (levels * scales.reshape(N, blocks, 1)).flatten(1)[:, :K].T)
    return y if bias is None else y + bias
