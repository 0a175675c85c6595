"""Arithmetic, comparisons, activations and casts."""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from ..tensors import TORCH_DTYPES
from .rounding import as_defined
from .table import VIEW, op, require

_UNARY = {
    "Abs": "abs",
    "Acos": "acos",
    "Acosh": "acosh",
    "Asin": "asin",
    "Asinh": "asinh",
    "Atan": "atan",
    "Atanh": "atanh",
    "BitwiseNot": "bitwise_not",
    "Ceil": "ceil",
    "Cos": "cos",
    "Cosh": "cosh",
    "Exp": "exp",
    "Expm1": "expm1",
    "Floor": "floor",
    "HardSwish": "hardswish",
    "IsNaN": "isnan",
    "Log": "log",
    "Log1p": "log1p",
    "Mish": "mish",
    "Neg": "neg",
    "Not": "logical_not",
    "Reciprocal": "reciprocal",
    "Relu": "relu",
    "Round": "round",
    "Sigmoid": "sigmoid",
    "Sign": "sign",
    "Sin": "sin",
    "Sinh": "sinh",
    "Softplus": "softplus",
    "Sqrt": "sqrt",
    "Tan": "tan",
    "Tanh": "tanh",
}
_BINARY = {
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and.Tensor",
    "BitwiseOr": "bitwise_or.Tensor",
    "BitwiseXor": "bitwise_xor.Tensor",
    "Equal": "eq.Tensor",
    "Greater": "gt.Tensor",
    "GreaterOrEqual": "ge.Tensor",
    "Less": "lt.Tensor",
    "LessOrEqual": "le.Tensor",
    "Or": "logical_or",
    "Xor": "logical_xor",
}
_ARITHMETIC = {"Add": "add.Tensor", "Mul": "mul.Tensor", "Sub": "sub.Tensor", "Where": "where.self"}
_FOLDED = {"Max": "maximum", "Min": "minimum", "Sum": "add.Tensor"}


def _function(like: str) -> Callable[..., Tensor]:
    name = like.partition(".")[0]
    function: Callable[..., Tensor] = getattr(torch, name, None) or getattr(functional, name)
    return function


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args: function(*args)


def _folded(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args: functools.reduce(function, args)


for _name, _like in (_UNARY | _BINARY | _ARITHMETIC).items():
    op(_name, _like, numbers=_name in _ARITHMETIC)(_plain(_function(_like)))
for _name, _like in _FOLDED.items():
    op(_name, _like)(_folded(_function(_like)))


@op("Mean", "add.Tensor")
def mean(*args: Tensor) -> Tensor:
    return functools.reduce(torch.add, args) / len(args)


@op("Div", "div.Tensor", numbers=True)
def div(a: Tensor | float, b: Tensor | float) -> Tensor:
    integers = isinstance(a, Tensor) and not a.is_floating_point()
    return torch.div(a, b, rounding_mode="trunc") if integers else torch.div(a, b)


@op("Pow", "pow.Tensor_Scalar")
def power(x: Tensor, y: Tensor) -> Tensor:
    if not x.is_floating_point():
        return x.double().pow(y).to(x.dtype) if y.is_floating_point() else x.pow(y).to(x.dtype)
    if y.numel() == 1 and y.dim() <= x.dim():
        return x.pow(y.item())
    return x.pow(y).to(x.dtype)


@op("Mod", "remainder.Tensor")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


@op("Erf", "erf")
def erf(x: Tensor) -> Tensor:
    return x.erf().to(x.dtype)


@op("Clip", "clamp")
def clip(
    x: Tensor,
    low: Tensor | None = None,
    high: Tensor | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Tensor:
    limits = [own if one is None else one.item() for one, own in ((low, min), (high, max))]
    if x.is_floating_point():  # an attribute is in fp32 whatever the tensor is in
        most = torch.finfo(x.dtype).max
        limits = [one if one is None or abs(one) <= most else one * torch.inf for one in limits]
    return x if limits == [None, None] else x.clamp(*limits)


@op("IsInf", "isinf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@op("LeakyRelu", "leaky_relu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@op("Elu", "elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@op("HardSigmoid", "hardsigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return (x * alpha + beta).clamp(0, 1)


@op("PRelu", "mul.Tensor")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return x.relu() + x.clamp(max=0) * slope


@op("Gelu com.microsoft.Gelu com.microsoft.BiasGelu", "gelu")
def gelu(x: Tensor, bias: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    x = x if bias is None else x + bias
    with as_defined():
        return functional.gelu(x, approximate=approximate)


@op("com.microsoft.FastGelu", "gelu")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x, bias, approximate="tanh")


@op("com.microsoft.QuickGelu", "silu")
def quick_gelu(x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * (x * alpha).sigmoid()


@op("com.microsoft.BiasAdd", "add.Tensor")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@op("com.microsoft.BiasSplitGelu", "mul.Tensor")
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = (x + bias).chunk(2, -1)
    return value * gelu(gate)


@op("Cast", "_to_copy")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    dtype = TORCH_DTYPES[ir.DataType(to)]
    return x if x.dtype == dtype else x.to(dtype)


@op("CastLike", "type_as")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x if x.dtype == like.dtype else x.to(like.dtype)


@op("Dropout", VIEW)
def dropout(
    x: Tensor,
    share: Tensor | None = None,
    training: Tensor | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    outputs: int,
) -> Any:
    require(training is None or not training.item())
    return x if outputs == 1 else (x, torch.ones(x.shape, dtype=torch.bool))


def _drawn(draw: Callable[..., Tensor], shape: list[int], seed: float | None) -> Tensor:
    """In fp32 for any dtype, so that a narrow model gets the numbers that the original does."""
    generator = None if seed is None else torch.Generator().manual_seed(int(seed))
    return draw(shape, generator=generator, dtype=torch.float32)


def _like_or(x: Tensor | None, shape: list[int] | None, dtype: int | None) -> tuple[Any, Any]:
    own = torch.float32 if x is None else x.dtype
    return shape if x is None else x.shape, TORCH_DTYPES[ir.DataType(dtype)] if dtype else own


@op("RandomNormal RandomNormalLike", "randn_like")
def random_normal(
    x: Tensor | None = None,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: list[int] | None = None,
) -> Tensor:
    size, wanted = _like_or(x, shape, dtype)
    return (_drawn(torch.randn, size, seed) * scale + mean).to(wanted)


@op("RandomUniform RandomUniformLike", "rand_like")
def random_uniform(
    x: Tensor | None = None,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    shape: list[int] | None = None,
) -> Tensor:
    size, wanted = _like_or(x, shape, dtype)
    return (_drawn(torch.rand, size, seed) * (high - low) + low).to(wanted)
