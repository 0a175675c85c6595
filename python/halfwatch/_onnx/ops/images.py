"""Convolutions, pooling and resizing, with any number of spatial axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.nn import functional

from .rounding import summing, wide
from .shapes import padded, repeated
from .table import ints, op, require

Ints = Sequence[int]


def _halves(totals: Ints, auto_pad: str) -> tuple[list[int], list[int]]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def _spans(kernel: Ints, dilations: Ints) -> list[int]:
    return [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]


def _pads(x: Tensor, spans: Ints, strides: Ints, pads: Ints, auto_pad: str) -> tuple[Ints, Ints]:
    if auto_pad.startswith("SAME"):
        axes = zip(x.shape[2:], spans, strides, strict=True)
        return _halves([max(span - (n - 1) % step - 1, 0) for n, span, step in axes], auto_pad)
    pads = list(pads) if pads and auto_pad != "VALID" else [0] * 2 * len(spans)
    return pads[: len(spans)], pads[len(spans) :]


@op("Conv", "convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = x.dim() - 2
    require(rank <= 3)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    before, after = _pads(x, _spans(weight.shape[2:], dilations), strides, pads, auto_pad)
    if before != after:
        x, before = padded(x, before, after), [0] * rank
    with summing(x):
        return torch.convolution(
            x, weight, bias, strides, before, dilations, False, [0] * rank, group
        )


@op("com.microsoft.NhwcConv", "convolution")
def channels_last_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    how: Any = dict(auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return convolution(x.movedim(-1, 1), weight.movedim(-1, 1), bias, **how).movedim(1, -1)


@op("ConvTranspose", "convolution")
def transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    rank = x.dim() - 2
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    sizes, extra = numpy.array(x.shape[2:]), numpy.array(output_padding or [0] * rank)
    spans = _spans(weight.shape[2:], dilations)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or sizes * strides
        totals = (sizes - 1) * strides + spans + extra - wanted
        before, after = _halves(totals.clip(0).tolist(), auto_pad)
        extra = extra - totals.clip(max=0)
    else:
        before, after = map(list, _pads(x, spans, strides, pads, auto_pad))
    # torch crops both ends alike, and can then add less than a stride to the far one.
    more = extra + before - after
    require(rank <= 3 and (more < strides).all())
    with summing(x):
        y = torch.convolution(
            x, weight, bias, strides, before, dilations, True, more.clip(0).tolist(), group
        )
    return padded(y, [0] * rank, more.clip(max=0).tolist())


@op("MaxPool", "max_pool2d")
def max_pool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    storage_order: int = 0,
    strides: Ints = (),
    outputs: int,
) -> Any:
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    before, after = _pads(x, _spans(kernel_shape, dilations), strides, pads, auto_pad)
    require(outputs == 1 and rank <= 3 and x.is_floating_point())
    rounds_up = bool(ceil_mode) and auto_pad == "NOTSET"
    if before != after or any(2 * n > size for n, size in zip(before, kernel_shape, strict=True)):
        require(not rounds_up and max(dilations) == 1)
        x, before = repeated(x, before, after, "edge"), [0] * rank  # which changes no maximum
    pool = getattr(functional, f"max_pool{rank}d")
    return pool(x, kernel_shape, strides, before, dilations, rounds_up)


@op("AveragePool", "avg_pool2d")
def average_pool(
    x: Tensor,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Any:
    rank = len(kernel_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    spans = _spans(kernel_shape, dilations)
    before, after = _pads(x, spans, strides, pads, auto_pad)
    y = padded(wide(x), before, after)
    counts = padded(y.new_ones(x.shape[2:]), before, after, count_include_pad)
    if ceil_mode and auto_pad == "NOTSET":
        # A last window may reach past the padding, but not begin in it. That part is not counted.
        sizes = numpy.array(counts.shape)
        more = (spans - sizes) % strides
        more *= sizes + more - spans < sizes - after
        require(pads or not count_include_pad or not more.any())  # where ONNX's releases differ
        y, counts = (padded(one, [0] * rank, more.tolist()) for one in (y, counts))
    for axis in range(-rank, 0):
        y, counts = (
            one.unfold(axis, spans[axis], strides[axis])[..., :: dilations[axis]].sum(-1)
            for one in (y, counts)
        )
    return (y / counts).to(x.dtype)


@op("GlobalAveragePool", "mean.dim")
def global_average_pool(x: Tensor) -> Tensor:
    with summing(x):
        return x.mean(list(range(2, x.dim())), keepdim=True)


@op("GlobalMaxPool", "amax")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(list(range(2, x.dim())), keepdim=True)


def _sources(size: int, resized: int, scale: float, mode: str) -> Any:
    """Where on the old axis each element of the new one lies."""
    new = numpy.arange(resized)
    if mode == "asymmetric":
        return new / scale
    if mode == "align_corners":
        require(math.isclose(size * scale, resized))
        return new * (size - 1) / max(resized - 1, 1)
    require(mode == "half_pixel" or (mode == "pytorch_half_pixel" and resized > 1))
    return (new + 0.5) / scale - 0.5


_NEAREST: dict[str, Any] = {
    "floor": numpy.floor,
    "ceil": numpy.ceil,
    "round_prefer_floor": lambda place: numpy.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: numpy.floor(place + 0.5),
}


def _picked(x: Tensor, axis: int, places: Any) -> Tensor:
    return x.index_select(axis, torch.from_numpy(places.clip(0, x.shape[axis] - 1)).long())


def _interpolated(x: Tensor, axis: int, places: Any, a: float | None) -> Tensor:
    """Linearly, or with Keys's cubic of that coefficient."""
    total: Any = 0
    for offset in (0, 1) if a is None else (-1, 0, 1, 2):
        neighbours = numpy.floor(places) + offset
        far = abs(places - neighbours)
        if a is None:
            share = 1 - far
        elif offset in (0, 1):
            share = ((a + 2) * far - (a + 3)) * far**2 + 1
        else:
            share = a * (((far - 5) * far + 8) * far - 4)
        share = torch.from_numpy(share.astype("f8" if x.dtype == torch.float64 else "f4"))
        along = [-1] + [1] * (x.dim() - 1 - axis % x.dim())
        total = total + _picked(x, axis, neighbours) * share.reshape(along)
    return total  # type: ignore[no-any-return]


@op("Resize Upsample", "upsample_bilinear2d")
def resize(
    x: Tensor,
    region: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: Ints = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Tensor:
    require(not antialias and keep_aspect_ratio_policy == "stretch")
    require(mode == "nearest" or (x.is_floating_point() and not exclude_outside))
    factors: Sequence[float] = ints(scales)
    if opset < 11:
        factors, coordinate_transformation_mode, nearest_mode = ints(region), "asymmetric", "floor"
        require(min(factors) >= 1)
    y = x
    for i, axis in enumerate(axes or range(x.dim())):
        size = x.shape[axis]
        resized = int(numpy.float32(factors[i]) * size) if factors else ints(sizes)[i]
        scale = factors[i] if factors else resized / size
        places = _sources(size, resized, scale, coordinate_transformation_mode)
        if scale == 1:
            continue
        if mode == "nearest":
            y = _picked(y, axis, _NEAREST[nearest_mode](places))
        else:
            y = _interpolated(y, axis, places, cubic_coeff_a if mode == "cubic" else None)
    return y.to(x.dtype)


@op("GridSample", "grid_sampler")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Tensor:
    require(x.dim() == 4 and x.is_floating_point())
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    y = wide(x)
    y = functional.grid_sample(y, grid.to(y.dtype), mode, padding_mode, bool(align_corners))
    return y.to(x.dtype)
