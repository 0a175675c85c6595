"""Where ONNX, or the hardware that it is for, rounds otherwise than torch's kernels do."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy
import torch
from torch import Tensor

from ..._torch_private.kernels import Kernels, onednn_mm
from ..tensors import NARROW

accumulator = contextvars.ContextVar("accumulator", default=torch.float32)
_WORTH_A_DETOUR = 2**22  # multiplications
_AS_IT_IS = contextlib.nullcontext()


def wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _widened(own: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    operands = (wide(arg) if isinstance(arg, Tensor) else arg for arg in args)
    return own(*operands, **kwargs).to(args[0].dtype)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    total = a.new_zeros(*a.shape[:-1], b.shape[-1])
    for column, row in zip(a.unsqueeze(-1).unbind(-2), b.unsqueeze(-2).unbind(-3), strict=True):
        total.addcmul_(column, row)
    return total


def _with_bias(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return _matmul(a, b) * alpha + (bias * beta if beta else 0)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return _matmul(a.reshape(-1, len(b)), b[:, None]).reshape(a.shape[:-1])


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *how: Any) -> Tensor:
    """One input channel at a time."""
    transposed, channels = how[3], x.shape[1] // how[5]
    total: Any = 0
    for i in range(channels):
        taps = weight[i::channels] if transposed else weight[:, i : i + 1]
        total = (
            total + torch.convolution(x[:, i::channels].float(), taps.float(), None, *how)
        ).half()
    return total if bias is None else total + bias.reshape([-1] + [1] * (x.dim() - 2))  # type: ignore[no-any-return]


def _running_sum(x: Tensor, dim: int) -> Tensor:
    # NumPy rounds after each addition.
    with numpy.errstate(all="ignore"):
        return torch.from_numpy(numpy.add.accumulate(x.numpy(), dim))


def _sum(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    rows = x.movedim(list(dims), list(range(len(dims)))).flatten(0, len(dims) - 1)
    total = _running_sum(rows, 0)[-1].clone()
    return total.reshape(x.sum(list(dims), keepdim).shape)


def _mean(x: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    return _sum(x, dims, keepdim) / math.prod(x.shape[dim] for dim in dims)


def _length(x: Tensor, _: float, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    return _sum(x * x, dims, keepdim).sqrt()


def _in_fp16(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(own: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # A watch may run the op again in a wider dtype.
        return (kernel if x.dtype == torch.float16 and x.numel() else own)(x, *args, **kwargs)

    return call


_MATMULS: dict[str, Callable[..., Tensor]] = {
    "aten.mm.default": _matmul,
    "aten.bmm.default": _matmul,
    "aten.mv.default": _dot,
    "aten.dot.default": _dot,
    "aten.addmm.default": _with_bias,
    "aten.baddbmm.default": _with_bias,
    "aten.convolution.default": _convolution,
}
_SUMS: dict[str, Callable[..., Tensor]] = {
    "aten.cumsum.default": _running_sum,
    "aten.sum.dim_IntList": _sum,
    "aten.mean.dim": _mean,
    "aten.linalg_vector_norm.default": _length,
}
_IN_FP16 = {name: _in_fp16(kernel) for name, kernel in (_MATMULS | _SUMS).items()}
# torch's narrow matmuls add up in fp32 too, but slowly on a CPU with no narrow arithmetic.
_IN_FP32: dict[str, Callable[..., Tensor]] = dict.fromkeys(
    [*_MATMULS, "aten.logsumexp.default"], _widened
)
_IN_FP32["aten.mm.default"] = lambda own, a, b: onednn_mm(own, wide(a), wide(b)).to(a.dtype)


def summing(x: Tensor) -> AbstractContextManager[Any]:
    """For an op that adds up elements of `x`, or products of them."""
    if x.dtype == accumulator.get() == torch.float16:
        return Kernels(_IN_FP32 | _IN_FP16)
    return Kernels(_IN_FP32) if x.dtype in NARROW else _AS_IT_IS


def multiplying(a: Tensor, b: Tensor) -> AbstractContextManager[Any]:
    if a.dtype == torch.float32 and b.dim() == 2 and a.numel() * b.shape[1] > _WORTH_A_DETOUR:
        return Kernels({"aten.mm.default": onednn_mm})
    return summing(a)


def _softmax(own: Callable[..., Tensor], x: Tensor, dim: int, to_float: bool) -> Tensor:
    """Step by step, as ONNX defines it, except that the sum does not overflow."""
    if x.dtype not in NARROW or x.numel() == 0:
        return own(x, dim, to_float)
    terms = (x - x.amax(dim, keepdim=True)).exp()
    total = wide(terms).sum(dim, keepdim=True)
    return (terms / total.where((rounded := total.to(x.dtype)).isinf(), rounded)).to(x.dtype)


def _log_softmax(own: Callable[..., Tensor], x: Tensor, dim: int, to_float: bool) -> Tensor:
    """The logarithm of a probability near 1 keeps its digits."""
    if x.numel() == 0:
        return own(x, dim, to_float)
    largest, place = wide(x).max(dim, keepdim=True)
    shifted = wide(x) - largest
    return (shifted - shifted.exp().scatter(dim, place, 0).sum(dim, True).log1p()).to(x.dtype)


def _gelu(own: Callable[..., Tensor], x: Tensor, approximate: str = "none") -> Tensor:
    """So does the result for a negative operand."""
    if approximate != "none":
        return own(x, approximate=approximate)
    return (wide(x) * -math.sqrt(0.5)).erfc_().mul_(0.5).mul_(x).to(x.dtype)


_AS_DEFINED: dict[str, Callable[..., Tensor]] = {
    "aten._softmax.default": _softmax,
    "aten._log_softmax.default": _log_softmax,
    "aten.gelu.default": _gelu,
}


def as_defined() -> AbstractContextManager[Any]:
    return Kernels(_AS_DEFINED)


def softmax(x: Tensor, dim: int) -> Tensor:
    with as_defined() if x.dtype in NARROW else _AS_IT_IS:
        return x.softmax(dim)
