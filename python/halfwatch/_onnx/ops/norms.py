"""Norms: ONNX's own, and those that ONNX Runtime's transformer optimiser fuses."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .indexing import gather
from .rounding import wide
from .table import inner, op, require

_FP32 = 1  # as a stash_type


def _axes(x: Tensor, axis: int) -> list[int]:
    return list(range(axis % x.dim(), x.dim()))


@op("BatchNormalization", "batch_norm")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    outputs: int,
) -> Tensor:
    require(outputs == 1 and not training_mode and x.dim() > 1)
    if any(one.dtype != x.dtype for one in (mean, variance, scale, bias)):
        mean, variance, scale, bias = map(wide, (mean, variance, scale, bias))
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@op("InstanceNormalization", "group_norm")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x.contiguous(), x.shape[1], scale, bias, epsilon)


@op("GroupNormalization", "group_norm")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: int = _FP32,
) -> Tensor:
    require(stash_type == _FP32 and scale.numel() == x.shape[1])
    return torch.group_norm(x.contiguous(), num_groups, scale, bias, epsilon)


@op("LpNormalization", "linalg_vector_norm")
def unit_length(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    length = inner(torch.linalg.vector_norm(x, p, axis, keepdim=True))
    return x / length.masked_fill(length == 0, 1)


@op("LayerNormalization", "layer_norm")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FP32,
    outputs: int,
) -> Tensor:
    require(outputs == 1 and stash_type == _FP32)
    shape = x.shape[axis:]
    if all(one is None or (one.shape, one.dtype) == (shape, x.dtype) for one in (scale, bias)):
        return functional.layer_norm(x, shape, scale, bias, epsilon)
    y = functional.layer_norm(x, shape, eps=epsilon).to(scale.dtype) * scale
    return y if bias is None else y + bias


@op("RMSNormalization SimplifiedLayerNormalization", "rms_norm")
def rms_norm(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = _FP32,
    outputs: int,
) -> Any:
    x = wide(x) if stash_type == _FP32 else x
    factor = (x.pow(2).mean(_axes(x, axis), keepdim=True) + epsilon).rsqrt()
    y = (x * factor).to(scale.dtype) * scale
    return y if outputs == 1 else (y, factor)


def _fused_norm(
    x: Tensor, scale: Tensor, bias: Tensor | None, epsilon: float, centred: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The result, the mean and the inverse deviation.

    These ops have no stash_type, and ONNX Runtime's CUDA kernels have kept the mean of the squares
    in the dtype of the input. So does this, since a file may meet any of them.
    """
    values = wide(x)
    mean = values.mean(-1, keepdim=True) if centred else None
    values = values if mean is None else values - mean
    variance = inner(values.pow(2).mean(-1, keepdim=True).to(x.dtype))
    factor = (wide(variance) + epsilon).rsqrt()
    y = (values * factor).to(x.dtype) * scale
    return y if bias is None else y + bias, mean, factor


def _summed(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return inner(x + skip if bias is None else x + skip + bias)


@op("com.microsoft.SkipLayerNormalization", "layer_norm")
def skip_layer_norm(
    x: Tensor,
    skip: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _summed(x, skip, bias)
    return *_fused_norm(total, scale, shift, epsilon, centred=True), total


@op("com.microsoft.SkipSimplifiedLayerNormalization", "rms_norm")
def skip_rms_norm(
    x: Tensor, skip: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> Any:
    total = _summed(x, skip, bias)
    return *_fused_norm(total, scale, None, epsilon, centred=False), total


@op("com.microsoft.EmbedLayerNormalization", "layer_norm")
def embed_layer_norm(
    ids: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    positions = torch.arange(ids.shape[1]) if positions is None else positions
    total = gather(word_table, ids) + gather(position_table, positions)
    if segments is not None and segment_table is not None:
        total = total + gather(segment_table, segments)
    lengths = torch.zeros(len(ids)) if mask is None else (mask == 1).sum(1)
    y = _fused_norm(inner(total), scale, shift, epsilon, centred=True)[0]
    return y, lengths.to(torch.int32), total


@op("com.microsoft.GroupNorm com.microsoft.SkipGroupNorm", "group_norm")
def fused_group_norm(
    x: Tensor,
    scale: Tensor,
    shift: Tensor,
    skip: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
    groups: int,
) -> Any:
    if skip is not None:
        x = _summed(x, skip[:, None, None] if skip.dim() == 2 else skip, bias)
    y = wide(x.movedim(-1, 1) if channels_last else x).contiguous()
    y = torch.group_norm(y, groups, wide(scale), wide(shift), epsilon)
    y = (functional.silu(y) if activation else y).to(x.dtype)
    return y.movedim(1, -1) if channels_last else y, x
